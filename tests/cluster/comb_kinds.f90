! Saves variables of many types and ranks, wipes them, and has them restored.
program kinds
  use, intrinsic :: iso_c_binding
  use mpi
  use combined
  implicit none
  type, bind(C) :: particle
    real(c_double) :: x
    integer(c_int) :: id
  end type
  integer(c_int8_t), target :: bytes(3) = 1
  integer(c_int64_t), target :: count = 2_c_int64_t**40
  real, target :: columns(4, 5) = 3
  complex(c_double_complex), allocatable, target :: waves(:, :, :), none(:), absent(:)
  logical, target :: flags(2, 1, 1, 1, 1, 1, 2) = .true.
  character(5), target :: words(2) = ["first", "other"]
  type(particle), target :: particles(3) = particle(4, 5)
  character(200) :: config
  integer :: status, version

  allocate (waves(0:2, 2, -1:1), none(0))
  waves = (6, 7)
  call MPI_Init(status)
  call get_command_argument(1, config)
  call expect(COMB_Init(MPI_COMM_WORLD, config) == COMB_SUCCESS)
  call expect(COMB_Protect(bytes) == COMB_SUCCESS)
  call expect(COMB_Protect(count) == COMB_SUCCESS)
  call expect(COMB_Protect(columns(:, 2:3)) == COMB_SUCCESS)
  call expect(COMB_Protect(waves) == COMB_SUCCESS)
  call expect(COMB_Protect(none) == COMB_SUCCESS)
  call expect(COMB_Protect(flags) == COMB_SUCCESS)
  call expect(COMB_Protect(words) == COMB_SUCCESS)
  call expect(COMB_Protect(c_loc(particles), c_sizeof(particles)) == COMB_SUCCESS)
  call expect(COMB_Checkpoint() == COMB_SUCCESS)

  bytes = 0; count = 0; columns = 0; waves = 0; flags = .false.; words = ""; particles = particle(0, 0)
  call expect(COMB_Recover(version) == COMB_SUCCESS)
  call expect(version == 1 .and. all(bytes == 1) .and. count == 2_c_int64_t**40 .and. all(flags))
  call expect(all(nint(sum(columns, 1)) == [0, 12, 12, 0, 0]) .and. nint(aimag(sum(waves))) == 7 * 18)
  call expect(all(words == ["first", "other"]) .and. all(particles%id == 5))
  call expect(COMB_Protect(absent) == COMB_FAILED)
  call expect(COMB_Finalize(0) == COMB_SUCCESS)
  call MPI_Finalize(status)
  print "(a)", "all came back"

contains

  subroutine expect(holds)
    logical, intent(in) :: holds
    if (.not. holds) error stop
  end subroutine
end program

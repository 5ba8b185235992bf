! Heat diffusion along a rod whose left end is held hot, protected by libcombined.so.
!
! usage: rod CONFIG [CRASH_AT]
!
! The final temperatures go to rod.bin, as 16 doubles for each rank.
program rod
  use, intrinsic :: iso_c_binding, only: c_int
  use, intrinsic :: iso_fortran_env, only: real64
  use mpi_f08
  use combined
  implicit none
  interface
    integer(c_int) function raise(signal) bind(C)
      import
      integer(c_int), value :: signal
    end function
  end interface
  integer, parameter :: cells = 16, steps = 500, every = 75, sigkill = 9
  real(real64), target :: u(0:cells + 1) = 0  ! whatever is protected must be a target
  integer, target :: done = 0
  real(real64), allocatable :: whole(:)
  integer :: rank, ranks, left, right, version, unit, crash_at = 0
  character(4096) :: config, word

  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks)
  call get_command_argument(1, config)
  call get_command_argument(2, word)
  if (word /= "") read (word, *) crash_at
  left = merge(rank - 1, MPI_PROC_NULL, rank > 0)
  right = merge(rank + 1, MPI_PROC_NULL, rank < ranks - 1)
  if (rank == 0) u(0) = 100

  call check(COMB_Init(MPI_COMM_WORLD, config))
  call check(COMB_Protect(u))
  call check(COMB_Protect(done))
  call check(COMB_Recover(version))
  if (rank == 0 .and. version > 0) print "(a, i0, a, i0)", "going on after step ", done, ", from version ", version

  do while (done < steps)
    call MPI_Sendrecv(u(1), 1, MPI_REAL8, left, 0, u(cells + 1), 1, MPI_REAL8, right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(u(cells), 1, MPI_REAL8, right, 0, u(0), 1, MPI_REAL8, left, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)
    u(1:cells) = ((u(0:cells - 1) + u(2:cells + 1)) + 2 * u(1:cells)) / 4
    done = done + 1
    if (done == crash_at .and. rank == ranks - 1) call check(raise(sigkill))
    if (mod(done, every) == 0) call check(COMB_Checkpoint())
  end do

  allocate (whole(cells * ranks))
  call MPI_Gather(u(1:cells), cells, MPI_REAL8, whole, cells, MPI_REAL8, 0, MPI_COMM_WORLD)
  if (rank == 0) then
    open (newunit=unit, file="rod.bin", access="stream", status="replace")
    write (unit) whole
    close (unit)
  end if
  call check(COMB_Finalize(.true.))
  call MPI_Finalize()

contains

  subroutine check(status)
    integer, intent(in) :: status
    if (status == COMB_SUCCESS) return
    call MPI_Finalize()  ! the call has printed the cause
    stop 1
  end subroutine
end program

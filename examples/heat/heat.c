/* Heat diffusion on a square plate whose top edge is held hot, protected by libcombined.so.
 *
 * usage: heat CONFIG [SIZE [STEPS [EVERY [CRASH_AT]]]]
 *
 * Each rank has a band of rows. The final temperatures go to plate.bin, as SIZE x SIZE doubles.
 */
#include <combined.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
    if (status == COMB_SUCCESS) return;
    MPI_Finalize(); /* the call has failed on every rank, and has printed the cause */
    exit(1);
}

/* One Jacobi step. Rows 0 and rows + 1 hold the neighbours' edges. */
static void advance(int rows, int size, double old[][size], double new[][size], int above, int below) {
    MPI_Sendrecv(old[1], size, MPI_DOUBLE, above, 0, old[rows + 1], size, MPI_DOUBLE, below, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    MPI_Sendrecv(old[rows], size, MPI_DOUBLE, below, 0, old[0], size, MPI_DOUBLE, above, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 1; i <= rows; i++)
        for (int j = 0; j < size; j++) {
            double left = j > 0 ? old[i][j - 1] : 0, right = j < size - 1 ? old[i][j + 1] : 0;
            new[i][j] = (old[i - 1][j] + old[i + 1][j] + left + right) / 4;
        }
}

static void write_plate(const double *band, int first_row, int rows, int size) {
    MPI_File file;
    MPI_Offset row_bytes = size * sizeof(double);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(MPI_COMM_WORLD, "plate.bin", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_set_size(file, size * row_bytes);
    MPI_File_write_at(file, first_row * row_bytes, band, rows * size, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int size = argc > 2 ? atoi(argv[2]) : 256, steps = argc > 3 ? atoi(argv[3]) : 500;
    int every = argc > 4 ? atoi(argv[4]) : 75, crash_at = argc > 5 ? atoi(argv[5]) : 0;
    if (argc < 2 || size < ranks || every < 1) {
        if (rank == 0) fprintf(stderr, "usage: heat CONFIG [SIZE [STEPS [EVERY [CRASH_AT]]]], with SIZE >= ranks\n");
        check(COMB_FAILED);
    }
    int first_row = size * rank / ranks, rows = size * (rank + 1) / ranks - first_row;
    int above = rank > 0 ? rank - 1 : MPI_PROC_NULL, below = rank < ranks - 1 ? rank + 1 : MPI_PROC_NULL;

    /* Buffers are protected by address, so the counter says which of the two grids is the current one. */
    int done = 0;
    double (*grids)[rows + 2][size] = calloc(2, sizeof *grids);
    if (!grids) MPI_Abort(MPI_COMM_WORLD, 1);
    for (int j = 0; rank == 0 && j < size; j++) grids[0][0][j] = grids[1][0][j] = 100;

    int version;
    check(COMB_Init(MPI_COMM_WORLD, argv[1]));
    check(COMB_Protect(grids, 2 * sizeof *grids));
    check(COMB_Protect(&done, sizeof done));
    check(COMB_Recover(&version));
    if (rank == 0 && version > 0) printf("going on after step %d, from version %d\n", done, version);

    while (done < steps) {
        advance(rows, size, grids[done % 2], grids[(done + 1) % 2], above, below);
        done++;
        if (done == crash_at && rank == ranks - 1) raise(SIGKILL);
        if (done % every == 0) check(COMB_Checkpoint());
    }

    write_plate(grids[done % 2][1], first_row, rows, size);
    check(COMB_Finalize(1));
    free(grids);
    MPI_Finalize();
    return 0;
}

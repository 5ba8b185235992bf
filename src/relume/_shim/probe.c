/* Starts the library as COMB_Init would, but with no MPI_Init, which a login node may forbid. */
#include <mpi.h>

int relume_comb_start(void);

int main(void) {
    int has_started;
    MPI_Initialized(&has_started); /* so that MPI is linked as in a real program */
    return relume_comb_start() != 0;
}

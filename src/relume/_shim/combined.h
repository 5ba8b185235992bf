/* Checkpoint/restart for MPI programs, by Relume. Link with -lcombined.
 *
 * Each call returns COMB_SUCCESS or COMB_FAILED, and prints the cause of a failure.
 * All but COMB_Protect are collective, and belong between MPI_Init and MPI_Finalize.
 */
#ifndef COMBINED_H
#define COMBINED_H

#include <mpi.h>
#include <stddef.h>

#define COMB_SUCCESS 0
#define COMB_FAILED (-1)

#ifdef __cplusplus
#define COMB_CONST_ const /* C++ passes no literal as a char *. */
extern "C" {
#else
#define COMB_CONST_
#endif

/* Read the INI file, and set up redundancy among the ranks of comm. */
int COMB_Init(MPI_Comm comm, COMB_CONST_ char *config);

/* Add a buffer to what is saved. It must stay where it is. Buffers are matched by their order. */
int COMB_Protect(void *data, size_t size);

/* Fill the buffers from the newest checkpoint. *restart becomes its version, or 0 if there never was one. */
int COMB_Recover(int *restart);

/* Save the next version, and return once it is committed and protected. */
int COMB_Checkpoint(void);

/* Let go of the folder. If every rank sets cleanup, first remove the checkpoints. */
int COMB_Finalize(int cleanup);

#ifdef __cplusplus
}
#endif
#undef COMB_CONST_

#endif

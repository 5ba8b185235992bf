/* Makes the calls that its arguments name, and ignores their statuses. Rank 0 prints them, if all ranks agree. */
#include <combined.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static unsigned char memory[1 << 16];

int main(int argc, char **argv) {
    int rank, version = -1, is_running = 1, value;
    size_t used = 0;
    char *config = argv[1];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 2; i < argc; i++) {
        char *word = argv[i];
        int answer = 0;
        if (!strcmp(word, "init")) used = 0, answer = COMB_Init(MPI_COMM_WORLD, config);
        else if (!strcmp(word, "init-no-path")) answer = COMB_Init(MPI_COMM_WORLD, rank ? NULL : config);
        else if (!strcmp(word, "init-no-comm")) answer = COMB_Init(MPI_COMM_NULL, config);
        else if (sscanf(word, "protect:%d", &value) == 1) answer = COMB_Protect(memory + used, value), used += value;
        else if (!strcmp(word, "protect-empty")) answer = COMB_Protect(NULL, 0);
        else if (!strcmp(word, "protect-null-on-1")) COMB_Protect(rank == 1 ? NULL : memory, 8);
        else if (!strcmp(word, "recover")) answer = COMB_Recover(&version);
        else if (!strcmp(word, "recover-no-version")) answer = COMB_Recover(NULL);
        else if (!strcmp(word, "version")) answer = version;
        else if (sscanf(word, "fill:%d", &value) == 1) memset(memory, value + rank, sizeof memory);
        else if (!strcmp(word, "value")) answer = memory[0] == memory[used - 1] ? memory[0] - rank : -1;
        else if (!strcmp(word, "checkpoint")) answer = COMB_Checkpoint();
        else if (sscanf(word, "finalize:%d", &value) == 1) answer = COMB_Finalize(value);
        else if (!strcmp(word, "finalize-each-its-own")) answer = COMB_Finalize(rank != 1);
        else if (!strcmp(word, "end-mpi")) is_running = MPI_Finalize();
        else abort();
        int range[2] = {answer, -answer};
        if (is_running) MPI_Allreduce(MPI_IN_PLACE, range, 2, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (rank == 0 && range[0] == -range[1]) printf("<%s=%d>\n", word, answer);
    }
    return is_running ? MPI_Finalize() : 0;
}

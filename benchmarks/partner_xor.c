/* The program that partner_xor.py links with each library. usage: program FOLDER BYTES VERSION CHECKPOINTS
 *
 * It recovers, checks that it got VERSION, and takes the checkpoints. Rank N's settings are in FOLDER/N.ini.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <combined.h> /* last, since partner-xor's needs size_t */

static int own_rank;
static double start;

static void require(int is_so, const char *what) {
    if (is_so) return;
    fprintf(stderr, "rank %d: %s failed\n", own_rank, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void begin(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    start = MPI_Wtime();
}

/* Prints the slowest rank's time. */
static void end(int status, const char *call) {
    double took = MPI_Wtime() - start, most;
    require(status == COMB_SUCCESS, call);
    MPI_Allreduce(&took, &most, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (own_rank == 0) printf("TIME %s %g\n", call, 1000 * most);
}

static uint64_t word(size_t at, int version) {
    return (at + 1) * 0x9E3779B97F4A7C15u * (2 * (1000 * version + own_rank) + 1);
}

int main(int argc, char **argv) {
    char config[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
    size_t words = strtoull(argv[2], NULL, 10) / sizeof(uint64_t);
    uint64_t *data = malloc(words * sizeof *data);
    for (size_t at = 0; at < words; at++) data[at] = word(at, 0);
    snprintf(config, sizeof config, "%s/%d.ini", argv[1], own_rank);

    begin();
    end(COMB_Init(MPI_COMM_WORLD, config), "init");
    require(COMB_Protect(data, words * sizeof *data) == COMB_SUCCESS, "protect");
    int found = -1;
    begin();
    end(COMB_Recover(&found), "recover");
    require(found == atoi(argv[3]), "finding the newest checkpoint");
    for (size_t at = 0; at < words; at++) require(data[at] == word(at, found), "getting the data back");

    for (int number = 1; number <= atoi(argv[4]); number++) {
        for (size_t at = 0; at < words; at++) data[at] = word(at, found + number);
        begin();
        end(COMB_Checkpoint(), "checkpoint");
    }
    begin();
    end(COMB_Finalize(0), "finalize");
    return MPI_Finalize();
}

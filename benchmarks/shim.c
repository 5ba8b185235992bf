/* The C side of shim.py. usage: shim CONFIG BYTES CHECKPOINTS */
#include <combined.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(int status) {
    if (status != COMB_SUCCESS) MPI_Abort(MPI_COMM_WORLD, 1);
}

static double status_mib(const char *format) {
    char line[256];
    double kib = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, format, &kib);
    fclose(status);
    return kib / 1024;
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    size_t size = strtoull(argv[2], NULL, 10);
    char *data = memset(malloc(size), 1, size);

    MPI_Barrier(MPI_COMM_WORLD);
    double resident = status_mib("VmRSS: %lf"), own = status_mib("RssAnon: %lf"), start = MPI_Wtime();
    check(COMB_Init(MPI_COMM_WORLD, argv[1]));
    if (rank == 0) {
        printf("COMB_Init, ms: %g\n", 1000 * (MPI_Wtime() - start));
        printf("memory added by COMB_Init, MiB: %g\n", status_mib("VmRSS: %lf") - resident);
        printf("of which not shared, MiB: %g\n", status_mib("RssAnon: %lf") - own);
    }
    check(COMB_Protect(data, size));
    for (int i = 0; i < atoi(argv[3]); i++) {
        memset(data, 2 * i + rank, size);
        MPI_Barrier(MPI_COMM_WORLD);
        start = MPI_Wtime();
        check(COMB_Checkpoint());
        if (rank == 0) printf("checkpoint, ms: %g\n", 1000 * (MPI_Wtime() - start));
    }
    if (rank == 0) printf("not shared after the checkpoints, MiB: %g\n", status_mib("RssAnon: %lf") - own);
    check(COMB_Finalize(1));
    return MPI_Finalize();
}

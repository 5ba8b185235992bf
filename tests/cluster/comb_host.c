/* A program with state of its own, which checks that the library leaves all of it alone.
 *
 * With a second argument it has handlers for signals, and makes each call from a new thread.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <combined.h>
#include <dirent.h>
#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#define TRAPS (FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_INEXACT)

static char *config, grid[1 << 20];
static int version, is_threaded;
static volatile sig_atomic_t ticks;
static struct sigaction handlers[32];

static void tick(int number) { ticks += number > 0; }

static int init(void) { return COMB_Init(MPI_COMM_WORLD, config); }
static int protect(void) { return COMB_Protect(grid, sizeof grid); }
static int recover(void) { return COMB_Recover(&version); }
static int finalize(void) { return COMB_Finalize(0); }
static int fail_to_checkpoint(void) { return COMB_Checkpoint() != COMB_FAILED; }

static void *make_call(void *call) {
    sigset_t before, after;
    pthread_sigmask(SIG_BLOCK, NULL, &before);
    feclearexcept(FE_ALL_EXCEPT), fesetround(FE_UPWARD), feenableexcept(TRAPS);
    assert(((int (*)(void))call)() == COMB_SUCCESS);
    assert(fegetexcept() == TRAPS && fegetround() == FE_UPWARD && !fetestexcept(FE_ALL_EXCEPT));
    fesetenv(FE_DFL_ENV);
    pthread_sigmask(SIG_BLOCK, NULL, &after);
    for (int number = 1; number < 32; number++) {
        struct sigaction now;
        sigaction(number, NULL, &now);
        assert(now.sa_handler == handlers[number].sa_handler);
        assert(sigismember(&before, number) == sigismember(&after, number));
    }
    assert(!strcmp(setlocale(LC_ALL, NULL), "C") && !getenv("LC_CTYPE") && !getenv("OPENBLAS_NUM_THREADS"));
    assert(__fpending(stdout) == strlen("buffered\n"));
    MPI_Errhandler world, self;
    MPI_Comm_get_errhandler(MPI_COMM_WORLD, &world), MPI_Comm_get_errhandler(MPI_COMM_SELF, &self);
    assert(world == MPI_ERRORS_ARE_FATAL && self == MPI_ERRORS_ARE_FATAL);
    return NULL;
}

static void check(int (*call)(void)) {
    pthread_t thread;
    if (is_threaded) assert(!pthread_create(&thread, NULL, make_call, call) && !pthread_join(thread, NULL));
    else make_call(call);
}

/* The threads to which the kernel may hand a SIGTERM. */
static int listeners(void) {
    int count = 0;
    char text[512];
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        snprintf(text, sizeof text, "/proc/self/task/%s/status", task->d_name);
        FILE *status = task->d_name[0] == '.' ? NULL : fopen(text, "r");
        unsigned long long blocked;
        while (status && fgets(text, sizeof text, status))
            if (sscanf(text, "SigBlk: %llx", &blocked) == 1) count += !(blocked >> (SIGTERM - 1) & 1);
        if (status) fclose(status);
    }
    closedir(tasks);
    return count;
}

int main(int argc, char **argv) {
    static char buffer[BUFSIZ];
    int provided, has_ended;
    config = argv[1], is_threaded = argc > 2;
    assert(COMB_Init(MPI_COMM_WORLD, config) == COMB_FAILED);
    if (is_threaded) MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    else MPI_Init(&argc, &argv);
    if (is_threaded) { /* with no SA_RESTART, so system calls are interrupted */
        sigaction(SIGINT, &(struct sigaction){.sa_handler = tick}, NULL);
        sigaction(SIGTERM, &(struct sigaction){.sa_handler = tick}, NULL);
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL);
    } else {
        signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL), signal(SIGXFSZ, SIG_DFL);
    }
    for (int number = 1; number < 32; number++) sigaction(number, NULL, &handlers[number]);
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    printf("buffered\n");
    int own_listeners = listeners();

    check(init), check(protect), check(recover);
    assert(grid[0] == version && grid[sizeof grid - 1] == version);
    memset(grid, version + 1, sizeof grid);
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){sizeof grid / 2, limit.rlim_max});
    check(fail_to_checkpoint);
    setrlimit(RLIMIT_FSIZE, &limit);
    if (is_threaded) {
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
        make_call(COMB_Checkpoint);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
        assert(ticks > 0);
    }
    check(COMB_Checkpoint);
    assert(is_threaded || listeners() == own_listeners);
    check(finalize);

    check(init), check(protect), check(recover); /* and no COMB_Finalize */
    MPI_Finalized(&has_ended);
    assert(!has_ended);
    MPI_Finalize();
    printf("all is well after version %d\n", version);
    return 0;
}

/* The five calls, handed on to relume._shim.calls in an embedded Python.
 *
 * libpython is opened by its path and not linked, so that its folder stays out of the program's search for other
 * libraries, and so that losing it is an error with a message. The interpreter is never ended: NumPy can't start twice.
 */
#include <Python.h>

#include <dlfcn.h>
#include <errno.h>
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>

#include "combined.h"
#include "installation.h" /* written by build.py */

#define REINSTALL "Run `relume comb-install` again, from the Python environment that the program is to use."

#define PYTHON_FUNCTIONS(X) \
    X(Py_IsInitialized) X(Py_GetVersion) X(PyPreConfig_InitIsolatedConfig) X(Py_PreInitialize) \
    X(PyConfig_InitIsolatedConfig) X(PyConfig_SetBytesString) X(PyConfig_Clear) X(Py_InitializeFromConfig) \
    X(Py_DecodeLocale) X(PyMem_RawFree) X(PyWideStringList_Append) X(PyStatus_Exception) X(PyEval_SaveThread) \
    X(PyGILState_Ensure) X(PyGILState_Release) X(PyImport_ImportModule) X(PyObject_GetAttrString) \
    X(PyObject_CallObject) X(Py_VaBuildValue) X(PyLong_AsLong) X(Py_DecRef) X(PyErr_PrintEx)

#define DECLARE(name) __typeof__(name) *name;
static struct {
    PYTHON_FUNCTIONS(DECLARE)
} py;

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool is_ready;
static bool has_tried_python, owns_python;
static int finalize_hook = MPI_KEYVAL_INVALID;

static int fail(const char *call, const char *format, ...) {
    char text[4096];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    dprintf(STDERR_FILENO, "relume: %s failed: %s\n", call, text);
    return COMB_FAILED;
}

/* ---- The state of the calling thread, which is the program's. Threads that Python starts inherit ours. */

typedef struct {
    fenv_t floating_point;
    sigset_t signals;
    int error_number;
} Borrowed;

/* Python expects a closed socket or a limit on file sizes to be an error, and not a signal. */
static const int IO_SIGNALS[] = {SIGPIPE, SIGXFSZ};
#define COUNT(array) (sizeof array / sizeof *array)

static Borrowed borrow_thread(void) {
    Borrowed host = {.error_number = errno};
    sigset_t blocked;
    fegetenv(&host.floating_point);
    fesetenv(FE_DFL_ENV); /* Python and NumPy make NaNs on purpose */
    sigemptyset(&blocked);
    for (size_t i = 0; i < COUNT(IO_SIGNALS); i++) sigaddset(&blocked, IO_SIGNALS[i]);
    pthread_sigmask(SIG_BLOCK, &blocked, &host.signals);
    return host;
}

static void return_thread(const Borrowed *host) {
    sigset_t ours;
    sigemptyset(&ours);
    for (size_t i = 0; i < COUNT(IO_SIGNALS); i++)
        if (!sigismember(&host->signals, IO_SIGNALS[i])) sigaddset(&ours, IO_SIGNALS[i]);
    while (sigtimedwait(&ours, NULL, &(struct timespec){0}) > 0) {}
    pthread_sigmask(SIG_SETMASK, &host->signals, NULL);
    fesetenv(&host->floating_point);
    errno = host->error_number;
}

/* ---- Python */

#define RAISED (-2)

/* What a function of relume._shim gives for a tuple of arguments, or RAISED once its traceback is printed. */
static int call_python(const char *module_name, const char *name, const char *format, ...) {
    Borrowed host = borrow_thread();
    PyGILState_STATE gil = py.PyGILState_Ensure();
    va_list values;
    va_start(values, format);
    PyObject *module = py.PyImport_ImportModule(module_name);
    PyObject *function = module ? py.PyObject_GetAttrString(module, name) : NULL;
    PyObject *arguments = function ? py.Py_VaBuildValue(format, values) : NULL;
    PyObject *result = arguments ? py.PyObject_CallObject(function, arguments) : NULL;
    va_end(values);
    int answer = result ? (int)py.PyLong_AsLong(result) : RAISED;
    if (!result) py.PyErr_PrintEx(0);
    py.Py_DecRef(result), py.Py_DecRef(arguments), py.Py_DecRef(function), py.Py_DecRef(module);
    py.PyGILState_Release(gil);
    return_thread(&host);
    return answer;
}

/* A program's own Python may end before its MPI does. */
static bool is_running(void) { return is_ready && py.Py_IsInitialized(); }

#define CALL(name, format, ...) \
    (is_running() ? call_python("relume._shim.calls", "call", "(s" format ")", name, ##__VA_ARGS__) \
                  : fail(name, "COMB_Init has not succeeded yet. Call it first, and check its status."))

static int status_of(int answer) { return answer < 0 ? COMB_FAILED : COMB_SUCCESS; }

static int load_python(void) {
    /* A program may have a Python of its own, and a process has room for only one. */
    if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized") && !dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL))
        return fail("COMB_Init", "libpython can't be loaded (%s). Every node must see it. " REINSTALL, dlerror());
#define LOAD(name) \
    if (!(py.name = (__typeof__(py.name))dlsym(RTLD_DEFAULT, #name))) \
        return fail("COMB_Init", "the Python in this process has no " #name ". " REINSTALL);
    PYTHON_FUNCTIONS(LOAD)
    return COMB_SUCCESS;
}

/* Isolated, it reads no PYTHON* variable, and leaves the locale, the signals and stdio as they are. */
static PyStatus initialize_python(void) {
    PyPreConfig early;
    py.PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    PyStatus status = py.Py_PreInitialize(&early);
    if (py.PyStatus_Exception(status)) return status;

    PyConfig config;
    py.PyConfig_InitIsolatedConfig(&config);
    config.module_search_paths_set = 1;
    status = py.PyConfig_SetBytesString(&config, &config.executable, PYTHON);
    for (size_t i = 0; i < COUNT(SEARCH_PATH) && !py.PyStatus_Exception(status); i++) {
        wchar_t *folder = py.Py_DecodeLocale(SEARCH_PATH[i], NULL);
        if (folder) status = py.PyWideStringList_Append(&config.module_search_paths, folder);
        py.PyMem_RawFree(folder);
    }
    if (!py.PyStatus_Exception(status)) status = py.Py_InitializeFromConfig(&config);
    py.PyConfig_Clear(&config);
    return status;
}

static int start_python(void) {
    if (has_tried_python) return owns_python ? COMB_SUCCESS : fail("COMB_Init", "Python did not start. " REINSTALL);
    if (load_python()) return COMB_FAILED;
    if (py.Py_IsInitialized()) return COMB_SUCCESS;
    int major = 0, minor = 0;
    sscanf(py.Py_GetVersion(), "%d.%d", &major, &minor);
    if (major != PY_MAJOR_VERSION || minor != PY_MINOR_VERSION)
        return fail("COMB_Init", "this process has Python %d.%d, and not " PY_VERSION ". " REINSTALL, major, minor);
    has_tried_python = true;
    PyStatus status = initialize_python();
    if (py.PyStatus_Exception(status))
        return fail("COMB_Init", "%s did not start (%s). " REINSTALL, PYTHON, status.err_msg ? status.err_msg : "");
    py.PyEval_SaveThread();
    owns_python = true;
    return COMB_SUCCESS;
}

/* Start Python and import the engine, with no need for MPI_Init. `relume comb-install` tries this too. */
int relume_comb_start(void) {
    pthread_mutex_lock(&starting);
    if (!is_ready) {
        Borrowed host = borrow_thread();
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, NULL); /* for a moment, Python has a handler for SIGINT */
        if (start_python() == COMB_SUCCESS) {
            int answer = call_python("relume._shim.start", "start", "(iiy)", INTERFACE, owns_python, MPICC);
            if (answer == RAISED) fail("COMB_Init", "Relume can't be imported by %s. " REINSTALL, PYTHON);
            is_ready = answer == COMB_SUCCESS;
        }
        return_thread(&host);
    }
    pthread_mutex_unlock(&starting);
    return is_ready ? COMB_SUCCESS : COMB_FAILED;
}

/* ---- MPI */

/* Until this has passed, any use of a handle may crash. */
static int check_mpi(void) {
    Dl_info ours;
    /* RTLD_GLOBAL lets mpi4py find our MPI, even if the program has opened us as a plug-in. */
    void *self = dladdr(&starting, &ours) ? dlopen(ours.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL) : NULL;
    void *linked = self ? dlsym(self, "PMPI_Init") : NULL, *used = dlsym(dlopen(NULL, RTLD_LAZY), "PMPI_Init");
    Dl_info theirs;
    if (linked && linked != used && dladdr(used, &theirs))
        return fail("COMB_Init", "this program uses the MPI in %s, and %s was built by %s for another. "
                    "Run `relume comb-install` with the program's mpicc.", theirs.dli_fname, ours.dli_fname, MPICC);
    int has_started, has_ended;
    MPI_Initialized(&has_started);
    MPI_Finalized(&has_ended);
    return has_started && !has_ended ? COMB_SUCCESS : fail("COMB_Init", "call it between MPI_Init and MPI_Finalize");
}

static int on_finalize(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)value, (void)extra;
    if (is_running()) CALL("MPI_Finalize", "");
    return MPI_SUCCESS;
}

/* MPI_Finalize deletes the attributes of MPI_COMM_SELF first, from the newest. So ours runs before the engine's. */
static void watch_finalize(void) {
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &finalize_hook, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, finalize_hook, NULL);
}

static void unwatch_finalize(void) {
    int has_ended;
    if (finalize_hook == MPI_KEYVAL_INVALID || MPI_Finalized(&has_ended) || has_ended) return;
    MPI_Comm_delete_attr(MPI_COMM_SELF, finalize_hook);
    MPI_Comm_free_keyval(&finalize_hook);
}

static int init(MPI_Comm comm, const char *config) {
    int is_inter = 0, rank, failed_rank;
    if (comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_inter);
    if (comm == MPI_COMM_NULL || is_inter) return fail("COMB_Init", "comm must be an intracommunicator with this rank");
    MPI_Comm_rank(comm, &rank);
    /* One node may lack Python, and the others must not wait for it. */
    int mine = relume_comb_start() == COMB_SUCCESS ? INT_MAX : rank;
    if (MPI_Allreduce(&mine, &failed_rank, 1, MPI_INT, MPI_MIN, comm) != MPI_SUCCESS)
        return fail("COMB_Init", "the ranks can't reach each other. Check the network, and restart the job.");
    if (mine != INT_MAX) return COMB_FAILED;
    if (failed_rank != INT_MAX) return fail("COMB_Init", "rank %d could not start Relume, and says why", failed_rank);
    if (CALL("COMB_Init", "iy", (int)MPI_Comm_c2f(comm), config) < 0) return COMB_FAILED;
    watch_finalize();
    return COMB_SUCCESS;
}

/* ---- The calls */

int COMB_Init(MPI_Comm comm, char *config) { return check_mpi() ? COMB_FAILED : init(comm, config); }

int relume_comb_init_fortran(int comm, const char *padded, size_t length) {
    if (check_mpi()) return COMB_FAILED;
    while (length && padded[length - 1] == ' ') length--;
    char *config = strndup(padded, length);
    int status = init(MPI_Comm_f2c(comm), config);
    free(config);
    return status;
}

int COMB_Protect(void *data, size_t size) {
    return status_of(CALL("COMB_Protect", "KK", (unsigned long long)(uintptr_t)data, (unsigned long long)size));
}

int COMB_Recover(int *restart) {
    int version = CALL("COMB_Recover", "");
    if (restart) *restart = version < 0 ? 0 : version;
    return status_of(version);
}

int COMB_Checkpoint(void) { return status_of(CALL("COMB_Checkpoint", "")); }

int COMB_Finalize(int cleanup) {
    int status = status_of(CALL("COMB_Finalize", "i", cleanup));
    unwatch_finalize();
    return status;
}

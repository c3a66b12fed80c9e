#define _GNU_SOURCE
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GUARD_BYTES 64 /* poisoned, so that running from one scratch array into the next is caught */
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) (void)0
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) (void)0
#define GUARD_BYTES 0
#endif

/* Waking a sleeping thread takes tens of microseconds, so one waits this long for the next call of a burst
 * before it sleeps. */
#define LINGER_NS 300000
#define KEPT_SCRATCH_BYTES (128u << 20)

/* ---- Scratch ---- */

typedef struct {
    void *block[2];
    size_t bytes[2];
} scratch;

static _Thread_local scratch mine;
static pthread_key_t scratch_key; /* only for its destructor */

static void free_scratch(void *held) {
    free(((scratch *)held)->block[TASK_SCRATCH]);
    free(((scratch *)held)->block[CALL_SCRATCH]);
}

static void drop_scratch(int which) {
    free(mine.block[which]);
    mine.block[which] = NULL;
    mine.bytes[which] = 0;
}

void *ts_scratch(int which, size_t bytes) {
    if (bytes >= mine.bytes[which]) {
        drop_scratch(which);
        if (posix_memalign(&mine.block[which], 64, bytes + 64)) return mine.block[which] = NULL;
        mine.bytes[which] = bytes + 64;
        pthread_setspecific(scratch_key, &mine);
    }
    ASAN_POISON_MEMORY_REGION(mine.block[which], mine.bytes[which]);
    ASAN_UNPOISON_MEMORY_REGION(mine.block[which], bytes);
    return mine.block[which];
}

void ts_trim_scratch(int which) {
    if (mine.bytes[which] > KEPT_SCRATCH_BYTES) drop_scratch(which);
}

void *arena_take(arena *from, size_t bytes) {
    uint8_t *taken = from->base ? from->base + from->used : NULL;
    size_t reserved = (bytes + 63) / 64 * 64 + GUARD_BYTES;
    if (taken) {
        ASAN_POISON_MEMORY_REGION(taken + bytes, reserved - bytes);
    }
    from->used += reserved;
    return taken;
}

bool arena_open(arena *sized) {
    *sized = (arena){.base = ts_scratch(TASK_SCRATCH, sized->used)};
    return sized->base != NULL;
}

/* ---- Pool ---- */

#ifdef __linux__
typedef cpu_set_t core_set;

/* The caller's cores, which may have changed since the workers started, less the one that it is on. In a
 * virtual machine the scheduler often leaves a woken thread on its waker's core while another is idle. */
static core_set cores_for_workers(void) {
    core_set cores = {0};
    sched_getaffinity(0, sizeof cores, &cores);
    int own = sched_getcpu();
    if (own >= 0 && CPU_COUNT(&cores) > 1) CPU_CLR(own, &cores);
    return cores;
}

static void move_to(const core_set *cores) {
    static _Thread_local core_set followed;
    if (CPU_EQUAL(&followed, cores)) return;
    followed = *cores;
    sched_setaffinity(0, sizeof followed, &followed);
}
#else
typedef int core_set;
static core_set cores_for_workers(void) { return 0; }
static void move_to(const core_set *cores) { (void)cores; }
#endif

typedef struct {
    ts_task_function *function;
    const void *context;
    ts_trace *trace;
    int64_t count;
    int threads, joined;
    atomic_int_fast64_t next;
    atomic_int failed;
} job;

static struct {
    pthread_mutex_t in_use, lock;
    pthread_cond_t posted, finished;
    job *open; /* may still be joined */
    int workers;
    core_set cores; /* on which workers may run */
    atomic_uint jobs_posted, busy;
} pool;

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void work_on(job *work, int thread) {
    for (int64_t task; (task = atomic_fetch_add(&work->next, 1)) < work->count;) {
        int64_t start = work->trace ? now_ns() : 0;
        int64_t tiles = work->function(work->context, task);
        if (tiles == OUT_OF_MEMORY) work->failed = 1;
        if (work->trace) work->trace[task] = (ts_trace){thread, start, now_ns(), tiles};
    }
    ts_trim_scratch(TASK_SCRATCH);
}

/* It does not yield: on a busy machine that gives the core away for milliseconds. */
static void linger_while(atomic_uint *counter, unsigned value, bool equal) {
    for (int64_t deadline = now_ns() + LINGER_NS; (*counter == value) == equal && now_ns() < deadline;) {
    }
}

static void *worker(void *unused) {
    for (unsigned seen = 0;;) {
        pthread_mutex_lock(&pool.lock);
        while (pool.jobs_posted == seen) pthread_cond_wait(&pool.posted, &pool.lock);
        seen = pool.jobs_posted;
        job *work = pool.open;
        int thread = work && work->joined < work->threads ? work->joined++ : 0;
        pool.busy += thread > 0;
        core_set cores = pool.cores;
        pthread_mutex_unlock(&pool.lock);
        move_to(&cores);
        if (!thread) continue; /* not needed, so straight back to sleep */

        work_on(work, thread);
        pthread_mutex_lock(&pool.lock);
        if (--pool.busy == 0) pthread_cond_signal(&pool.finished);
        pthread_mutex_unlock(&pool.lock);
        linger_while(&pool.jobs_posted, seen, true);
    }
    return unused;
}

/* If the system refuses a thread, the job runs on those that there are. */
static void start_workers(int wanted) {
    sigset_t all, before; /* workers block signals, so that Ctrl-C reaches Python */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.workers < wanted && !pthread_create(&thread, NULL, worker, NULL);) {
        pthread_detach(thread);
        pool.workers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Also runs in a forked child, which inherits the pool's state but none of its threads. */
static void reset_pool(void) {
    pool = (__typeof__(pool)){
        .in_use = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .posted = PTHREAD_COND_INITIALIZER,
        .finished = PTHREAD_COND_INITIALIZER,
    };
}

__attribute__((constructor)) static void set_up(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
    pthread_key_create(&scratch_key, free_scratch);
}

int ts_run_tasks(ts_task_function *function, const void *context, int64_t count, int threads,
                 ts_trace *trace) {
    if (threads > count) threads = (int)count;
    job work = {.function = function,
                .context = context,
                .trace = trace,
                .count = count,
                .threads = threads,
                .joined = 1};
    /* A caller that finds the pool taken works alone: the cores are already busy. */
    if (threads < 2 || pthread_mutex_trylock(&pool.in_use)) {
        work_on(&work, 0);
        return work.failed;
    }
    core_set cores = cores_for_workers();
    if (pool.workers < threads - 1) start_workers(threads - 1);
    pthread_mutex_lock(&pool.lock);
    pool.open = &work;
    pool.cores = cores;
    pool.jobs_posted++;
    pthread_mutex_unlock(&pool.lock);
    /* An earlier call may have started many more workers than this one needs. */
    for (int woken = 1; woken < threads; woken++) pthread_cond_signal(&pool.posted);

    work_on(&work, 0);

    pthread_mutex_lock(&pool.lock);
    pool.open = NULL; /* a worker that wakes late is not waited for */
    pthread_mutex_unlock(&pool.lock);
    linger_while(&pool.busy, 0, false);
    pthread_mutex_lock(&pool.lock);
    while (pool.busy) pthread_cond_wait(&pool.finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    pthread_mutex_unlock(&pool.in_use);
    return work.failed;
}

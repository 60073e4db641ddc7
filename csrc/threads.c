/* The thread pool, and each thread's working memory.
 *
 * Parts are claimed, not assigned: a worker that is asleep, descheduled or
 * could not be started costs time, never a result. The caller waits only for
 * parts that another thread has claimed.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "qopt.h"

/* Longer than Python takes between two layers, since a wake-up costs more than a small layer. */
#define SPIN_NANOSECONDS 300000

static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER; /* held for the length of a job */
static pthread_mutex_t bedroom = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_clock = PTHREAD_COND_INITIALIZER;
static size_t workers;
static atomic_size_t sleepers;

/* The plain fields are read only by a thread that holds a claim, which keeps the job alive. */
static _Alignas(64) struct {
    qopt_kernel *kernel;
    const struct qopt_call *call;
    size_t parts;
    atomic_size_t seats; /* for workers: the pool may have more than this job asked for */
    atomic_size_t unclaimed, unfinished;
    atomic_size_t front, back;
    atomic_int failed;
} job;

static void relax(unsigned turn)
{
    if (turn % 256 == 0)
        sched_yield(); /* there may be more threads than cores */
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#ifdef __linux__
static atomic_int callers_core = -1;

static void note_callers_core(void) { atomic_store(&callers_core, sched_getcpu()); }

/* In a virtual machine Linux often wakes a worker on the core that woke it, though another is
 * idle, and leaves it there for many layers. This moves it without pinning it. */
static void leave_callers_core(void)
{
    int core = sched_getcpu();
    cpu_set_t allowed, others;
    if (core < 0 || core != atomic_load(&callers_core) ||
        sched_getaffinity(0, sizeof allowed, &allowed))
        return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
static void note_callers_core(void) {}
static void leave_callers_core(void) {}
#endif

static int take_one(atomic_size_t *counter)
{
    size_t left = atomic_load(counter);
    while (left && !atomic_compare_exchange_weak(counter, &left, left - 1))
        continue;
    return left != 0;
}

/* The caller works from the first part on and the workers from the last, so that from one
 * layer to the next each mostly keeps to the same region of the image. */
static void run_unclaimed_parts(int is_caller)
{
    while (take_one(&job.unclaimed)) {
        size_t part = is_caller ? atomic_fetch_add(&job.front, 1) : atomic_fetch_sub(&job.back, 1);
        if (job.kernel(job.call, part, job.parts))
            atomic_store(&job.failed, 1);
        atomic_fetch_sub(&job.unfinished, 1);
    }
}

static void wait_for_work(void)
{
    int64_t bedtime = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned turn = 1; turn % 64 || nanoseconds() < bedtime; turn++) {
        if (atomic_load(&job.seats))
            return;
        relax(turn);
    }
    pthread_mutex_lock(&bedroom);
    atomic_fetch_add(&sleepers, 1);
    if (!atomic_load(&job.seats))
        pthread_cond_wait(&alarm_clock, &bedroom);
    atomic_fetch_sub(&sleepers, 1);
    pthread_mutex_unlock(&bedroom);
}

static void *work(void *unused)
{
    for (;;) {
        leave_callers_core();
        if (take_one(&job.seats))
            run_unclaimed_parts(0);
        wait_for_work();
    }
    return unused;
}

static void hire(size_t wanted)
{
    /* Workers inherit a full mask, so that Ctrl-C reaches the interpreter's thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    for (; workers < wanted && !pthread_create(&thread, NULL, work, NULL); workers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* A forked child has no workers, and its locks may be held by threads that it lacks. */
static void forget_workers(void)
{
    pthread_mutex_init(&owner, NULL);
    pthread_mutex_init(&bedroom, NULL);
    pthread_cond_init(&alarm_clock, NULL);
    workers = 0;
    atomic_store(&sleepers, 0);
    atomic_store(&job.seats, 0);
    atomic_store(&job.unclaimed, 0);
}

static pthread_key_t scratch_key;

__attribute__((constructor)) static void set_up(void)
{
    pthread_key_create(&scratch_key, free);
    pthread_atfork(NULL, NULL, forget_workers);
}

int qopt_run(qopt_kernel *kernel, const struct qopt_call *call, size_t threads, size_t parts)
{
    /* A second caller does its own work rather than queue behind the first. */
    if (threads == 1 || pthread_mutex_trylock(&owner))
        return kernel(call, 0, 1);
    note_callers_core();
    if (workers < threads - 1)
        hire(threads - 1);
    job.kernel = kernel;
    job.call = call;
    job.parts = parts;
    atomic_store(&job.failed, 0);
    atomic_store(&job.unfinished, parts);
    atomic_store(&job.front, 0);
    atomic_store(&job.back, parts - 1);
    atomic_store(&job.unclaimed, parts);
    atomic_store(&job.seats, threads - 1);
    size_t asleep = atomic_load(&sleepers);
    if (asleep && workers - asleep < threads - 1) {
        pthread_mutex_lock(&bedroom);
        for (size_t awake = workers - asleep; awake < threads - 1; awake++)
            pthread_cond_signal(&alarm_clock);
        pthread_mutex_unlock(&bedroom);
    }
    run_unclaimed_parts(1);
    atomic_store(&job.seats, 0);
    for (unsigned turn = 1; atomic_load(&job.unfinished); turn++)
        relax(turn);
    int failed = atomic_load(&job.failed);
    pthread_mutex_unlock(&owner);
    return failed;
}

void *qopt_scratch(size_t bytes)
{
    enum { HEADER = 64 }; /* holds the capacity */
    size_t *block = pthread_getspecific(scratch_key);
#ifndef __SANITIZE_ADDRESS__ /* a block left over from a larger layer would hide an overrun */
    if (block && *block >= bytes)
        return (char *)block + HEADER;
#endif
    void *larger;
    if (posix_memalign(&larger, HEADER, HEADER + bytes))
        return NULL;
    if (pthread_setspecific(scratch_key, larger)) {
        free(larger);
        return NULL;
    }
    free(block);
    *(size_t *)larger = bytes;
    return (char *)larger + HEADER;
}

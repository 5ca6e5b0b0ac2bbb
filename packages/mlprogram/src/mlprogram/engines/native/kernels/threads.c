// The process's helper threads. A step shares out hundreds of jobs of a few microseconds, so they
// spin between jobs, and sleep only once none has come for a while.
//
// The caller takes tasks too, and waits only for tasks that a helper has begun. So a helper that is
// asleep, or has lost its core, holds nothing up.

#include <immintrin.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <x86intrin.h>

#include "tape.h"

enum { SPIN_TICKS = 1 << 22 /* a millisecond or two */, SPINS_PER_YIELD = 512 };

static struct Pool {
    _Alignas(64) atomic_size_t unclaimed;
    atomic_size_t unfinished;
    Task *task;
    const void *job;
    size_t count;
    _Alignas(64) atomic_int is_taken, sleepers, alarm;
    size_t helpers;
} pool;

static void spin(size_t round) {
    if (round % SPINS_PER_YIELD) _mm_pause();
    else sched_yield();  // the thread that we wait for may need this core
}

static int take_tasks(void) {
    size_t done = 0, left = pool.unclaimed;
    while (left)
        if (atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1))
            pool.task(pool.job, pool.count - left), done++, left = pool.unclaimed;
    if (done) pool.unfinished -= done;
    return done > 0;
}

static void *help(void *unused) {
    for (;;) {
        uint64_t since = __rdtsc();
        for (size_t round = 1; __rdtsc() - since < SPIN_TICKS; round++)
            if (take_tasks()) since = __rdtsc(), round = 0;
            else spin(round);
        int alarm = pool.alarm;
        pool.sleepers++;
        if (!pool.unclaimed) syscall(SYS_futex, &pool.alarm, FUTEX_WAIT_PRIVATE, alarm, NULL);
        pool.sleepers--;
    }
    return unused;
}

// Signals are for Python's threads. If no helper can be had, the caller does its share.
static void start_helpers(size_t helpers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t helper; pool.helpers < helpers; pool.helpers++)
        if (!pthread_create(&helper, NULL, help, NULL)) pthread_detach(helper);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void share_out(Task *task, const void *job, size_t count, size_t threads) {
    // While one of Python's threads has the helpers, another works alone.
    if (count < 2 || threads < 2 || atomic_exchange(&pool.is_taken, 1)) {
        for (size_t i = 0; i < count; i++) task(job, i);
        return;
    }
    if (pool.helpers < threads - 1) start_helpers(threads - 1);
    pool.task = task, pool.job = job, pool.count = count;
    atomic_store_explicit(&pool.unfinished, count, memory_order_relaxed);
    pool.unclaimed = count;
    if (pool.sleepers) {
        pool.alarm++;
        syscall(SYS_futex, &pool.alarm, FUTEX_WAKE_PRIVATE, (int)threads - 1);
    }
    take_tasks();
    for (size_t round = 1; pool.unfinished; round++) spin(round);
    atomic_store_explicit(&pool.is_taken, 0, memory_order_release);
}

// A forked child has none of its parent's threads.
static void forget_helpers(void) { pool = (struct Pool){0}; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_helpers); }

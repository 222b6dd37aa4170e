// The loop of native_loop.py, which explains it and mirrors these structs.
#include <sched.h>
#include <string.h>
#include <time.h>

using Long = long long;

// At time t, a place is at origins[origin] + offset + t * stride.
struct Place { Long origin, offset, stride; };
struct Copy { Place to, from; Long bytes, narrows; };  // `narrows`: from double to float.
struct Floats { const void* values; Long count, are_doubles; };
struct Mailbox { volatile Long *local, *remote; };
template <class T> struct List { const T* items; Long count; };

struct Loop {
    int (*act)(void*, int);
    void* table;
    List<Copy> before, after;
    List<Floats> checked;
    List<Mailbox> mailboxes;
    double* patience;
    double spin_seconds;
    Long num_envs;
    const bool *terminated, *truncated;
    bool *first, *finished;
    Long origins[3], time, end, has_acted, fault;
    double acting_seconds;
};

enum Stop { ACTED, SENT, SUSPECT, DONE, FAULT };
enum { COUNT, HAS_CONTENT, ASLEEP, TAKEN };  // A mailbox's cells,
enum { SLEEPS, BACK_OFF };                   // and a poller's, as in backends/mailbox.py.

#define EACH(item, list) for (auto item = list.items; item < list.items + list.count; ++item)

static double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void copy(const Loop& loop, List<Copy> copies) {
    auto at = [&](Place place) { return loop.origins[place.origin] + place.offset + loop.time * place.stride; };
    EACH(each, copies) {
        Long to = at(each->to), from = at(each->from);
        if (!each->narrows) memcpy((void*)to, (void*)from, each->bytes);
        else for (Long i = 0; i < each->bytes / 4; ++i) ((float*)to)[i] = ((double*)from)[i];
    }
}

template <class T> static bool fit_float32(const T* values, Long count) {
    int misfits = 0;
#pragma omp simd reduction(| : misfits)
    for (Long i = 0; i < count; ++i) misfits |= !(__builtin_fabs(values[i]) < 1e38);
    return !misfits;
}

static bool send(const Loop& loop) {
    if (!loop.mailboxes.count || loop.patience[SLEEPS]) return false;
    EACH(box, loop.mailboxes) if (box->remote[ASLEEP]) return false;
    __atomic_thread_fence(__ATOMIC_RELEASE);
    EACH(box, loop.mailboxes) box->local[HAS_CONTENT] = 0, box->local[COUNT] += 1;
    return true;
}

static bool all_empty(const Loop& loop, double sent) {
    EACH(box, loop.mailboxes) {
        while (box->remote[COUNT] == box->local[TAKEN]) {
            if (now() > sent + loop.spin_seconds) return false;
            sched_yield();
        }
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    EACH(box, loop.mailboxes) if (box->remote[HAS_CONTENT]) return false;
    EACH(box, loop.mailboxes) box->local[TAKEN] += 1;
    loop.patience[BACK_OFF] *= 0.99;
    return true;
}

extern "C" Stop advance(Loop& loop) {
    for (int steps = 0;; ++steps) {
        if (loop.has_acted) {  // And the envs have stepped since.
            EACH(each, loop.checked) {
                if (!(each->are_doubles ? fit_float32((const double*)each->values, each->count)
                                        : fit_float32((const float*)each->values, each->count)))
                    return SUSPECT;
            }
            for (Long i = 0; i < loop.num_envs; ++i)
                loop.first[i] = loop.finished[i], loop.finished[i] = loop.terminated[i] | loop.truncated[i];
            if (++loop.time == loop.end) return DONE;
        }
        double began = now();
        copy(loop, loop.before);
        if ((loop.fault = loop.act(loop.table, 1))) return FAULT;
        copy(loop, loop.after);
        double acted = now();
        loop.acting_seconds += acted - began, loop.has_acted = 1;
        if (steps == 255 || !send(loop)) return ACTED;  // Python must get to handle signals now and then.
        if (!all_empty(loop, acted)) return SENT;
    }
}

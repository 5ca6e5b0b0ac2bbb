// What a kernel needs of ONNX Runtime: its operands, its result, and the session's threads.
//
// The runtime's wheel has no headers. Its C interface is a table of functions that only ever
// grows, so the few that are used here are called by their place in `onnxruntime_c_api.h`.

#pragma once

#include <stddef.h>
#include <stdint.h>

enum { API_VERSION = 24, MOST_AXES = 8 };

enum {
    CREATE_STATUS = 0,
    CREATE_DOMAIN = 26,
    DOMAIN_ADD = 27,
    ADD_DOMAIN = 28,
    GET_DATA = 51,
    GET_INPUT_COUNT = 88,
    GET_INPUT = 90,
    GET_OUTPUT = 91,
    GET_INTEGERS = 163,
    PARALLEL_FOR = 274,
    GET_TYPE_AND_SHAPE = 414,
};

#define EXPORTED __attribute__((visibility("default")))
#define MISFIT "the operands do not fit"

extern void *const *api;

#define API(place, ...) ((Status(*)(__VA_ARGS__))api[place])

typedef struct Status *Status;  // NULL is success

// ONNX's numbers for element types. NumPy has no bfloat16, so those arrive as uint16.
typedef enum { FP32 = 1, BF16 = 4, FP16 = 10 } Format;

typedef struct {
    const void *data;
    Format format;
    const int64_t *shape;
    size_t rank;
} Tensor;

// One run of a node. `settings` is the node's one attribute.
typedef struct {
    void *context;
    const Tensor *inputs;
    size_t input_count;
    const int64_t *settings;
    size_t setting_count;
} Call;

static inline Status refuse(const char *reason) {
    enum { INVALID_ARGUMENT = 2 };
    return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, reason);
}

static inline Status make_result(const Call *call, const int64_t *shape, size_t rank, float **data) {
    void *value;
    Status status =
        API(GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(call->context, 0, shape, rank, &value);
    return status ? status : API(GET_DATA, void *, float **)(value, data);
}

typedef void Task(const void *job, size_t index);

static inline Status share_out(const Call *call, Task *task, const void *job, size_t count) {
    if (count > 1)
        return API(PARALLEL_FOR, void *, Task *, size_t, size_t, const void *)(call->context, task, count, 0, job);
    if (count) task(job, 0);
    return NULL;
}

static inline size_t elements(const int64_t *shape, size_t from, size_t to) {
    size_t count = 1;
    while (from < to) count *= shape[from++];
    return count;
}

// Offers the kernels to ONNX Runtime, as ops of the domain "mlprogram".

#include "host.h"

#include <stdlib.h>

typedef Status Kernel(const Call *call);
Kernel linear, convolve, attend;

enum { MOST_INPUTS = 4 };

// The runtime's `OrtCustomOp`, in its order, and then what tells one of our ops from another.
typedef struct {
    uint32_t version;
    const void *create, *name, *provider, *input_type, *input_count, *output_type, *output_count;
    const void *compute, *destroy, *input_kind, *output_kind, *input_memory;
    const void *fewest_inputs, *inputs_alike, *fewest_outputs, *outputs_alike;
    const void *create_or_refuse, *compute_or_refuse, *infer_shape, *first_opset, *last_opset;
    const void *aliasing[4];
    const char *title;
    Kernel *kernel;
} Op;

typedef struct {
    Kernel *kernel;
    size_t setting_count;
    int64_t settings[];
} Node;

void *const *api;

static Status create(const Op *op, const void *unused, const void *info, Node **node) {
    Status (*read)(const void *, const char *, int64_t *, size_t *) = api[GET_INTEGERS];
    size_t count;
    Status status = read(info, "settings", NULL, &count);
    if (status) return status;
    if (!(*node = malloc(sizeof(Node) + count * sizeof(int64_t)))) return refuse("out of memory");
    **node = (Node){op->kernel, count};
    return read(info, "settings", (*node)->settings, &count);
}

static Status compute(const Node *node, void *context) {
    Tensor inputs[MOST_INPUTS];
    Call call = {context, inputs, 0, node->settings, node->setting_count};
    Status status = API(GET_INPUT_COUNT, void *, size_t *)(context, &call.input_count);
    if (!status && call.input_count > MOST_INPUTS) return refuse("too many operands");
    for (Tensor *each = inputs; !status && each < inputs + call.input_count; each++) {
        void *value;
        status = API(GET_INPUT, void *, size_t, void **)(context, each - inputs, &value);
        status = status ?: API(GET_DATA, void *, const void **)(value, &each->data);
        status = status ?: API(GET_TYPE_AND_SHAPE, void *, Format *, const int64_t **, size_t *)(
            value, &each->format, &each->shape, &each->rank);
    }
    return status ?: node->kernel(&call);
}

static const char *title(const Op *op) { return op->title; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static size_t two(void) { return 2; }

// Every op takes one or more operands of any types, and gives one fp32 result, on the CPU.
#define OP(its_title, its_kernel)                                                              \
    {                                                                                          \
        .version = API_VERSION, .title = its_title, .kernel = its_kernel, .name = title,       \
        .create_or_refuse = create, .compute_or_refuse = compute, .destroy = free,             \
        .provider = zero, .input_memory = zero, .first_opset = one, .last_opset = one,         \
        .input_count = one, .input_kind = two /* variadic */, .input_type = zero /* any */,    \
        .fewest_inputs = one, .inputs_alike = zero,                                            \
        .output_count = one, .output_kind = zero /* required */, .output_type = one /* fp32 */, \
        .fewest_outputs = one, .outputs_alike = zero,                                          \
    }

static const Op OPS[] = {OP("Linear", linear), OP("Convolve", convolve), OP("Attend", attend)};

typedef struct {
    void *const *(*get_api)(uint32_t version);
} ApiBase;

EXPORTED Status RegisterCustomOps(void *options, const ApiBase *base) {
    api = base->get_api(API_VERSION);
    if (!api) return NULL;  // too old a runtime, which will say that it lacks these ops
    static void *domain;    // every session borrows it
    Status status = NULL;
    if (!domain) {
        status = API(CREATE_DOMAIN, const char *, void **)("mlprogram", &domain);
        for (size_t i = 0; !status && i < sizeof OPS / sizeof *OPS; i++)
            status = API(DOMAIN_ADD, void *, const Op *)(domain, &OPS[i]);
    }
    return status ?: API(ADD_DOMAIN, void *, void *)(options, domain);
}

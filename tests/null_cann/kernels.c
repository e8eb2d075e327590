// libopapi. Every kernel is logged with its tensors, and computes nothing but what later shapes and branches
// depend on: the few in VALUES work on small tensors, and any other zeroes a small output.
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null_cann.h"

enum { MOST_DIMENSIONS = 12, MOST_ARGUMENTS = 64, MOST_TENSORS = 256 };
// Integers hold routing tables, which are as large as tokens x experts.
enum { MOST_FLOATS = 1 << 12, MOST_INTEGERS = 1 << 22 };

typedef struct {
    int dimensions, dtype;
    int64_t sizes[MOST_DIMENSIONS], strides[MOST_DIMENSIONS], elements;
    char *data;
} Tensor;
typedef struct { uint64_t count; Tensor *items[]; } TensorList;
typedef struct { uint64_t count; int64_t items[]; } IntArray;
typedef struct { double value; } Scalar;

// What this thread has made for its next kernel, so that they can be told from its other arguments.
static _Thread_local struct { void *object; bool is_list; } fresh[MOST_TENSORS];
static _Thread_local int fresh_count;

static void *remembered(void *object, bool is_list) {
    if (fresh_count < MOST_TENSORS) fresh[fresh_count].object = object, fresh[fresh_count++].is_list = is_list;
    return object;
}

static int forget(void *object) {
    for (int i = 0; i < fresh_count; i++)
        if (fresh[i].object == object) fresh[i] = fresh[--fresh_count];
    return 0;
}

Tensor *aclCreateTensor(int64_t *sizes, uint64_t dimensions, int dtype, int64_t *strides, int64_t offset, int format,
                        int64_t *storage_sizes, uint64_t storage_dimensions, char *storage) {
    Tensor *tensor = malloc(sizeof(Tensor));
    *tensor = (Tensor){dimensions, dtype, .elements = 1, .data = storage + offset * width_of(dtype)};
    for (uint64_t d = 0; d < dimensions; d++) {
        tensor->elements *= tensor->sizes[d] = sizes[d];
        tensor->strides[d] = strides ? strides[d] : 0;
    }
    return remembered(tensor, false);
}

TensorList *aclCreateTensorList(Tensor **items, uint64_t count) {
    TensorList *list = malloc(sizeof(TensorList) + count * sizeof *items);
    list->count = count;
    for (uint64_t i = 0; i < count; i++) forget(list->items[i] = items[i]);
    return remembered(list, true);
}

IntArray *aclCreateIntArray(int64_t *items, uint64_t count) {
    IntArray *array = malloc(sizeof(IntArray) + count * sizeof *items);
    array->count = count;
    memcpy(array->items, items, count * sizeof *items);
    return array;
}

Scalar *aclCreateScalar(void *value, int dtype) {
    Scalar *scalar = malloc(sizeof(Scalar));
    scalar->value = load(value, dtype);
    return scalar;
}

static char any_object;
void *aclCreateFloatArray(void) { return &any_object; }
void *aclCreateBoolArray(void) { return &any_object; }
void *aclCreateScalarList(void) { return &any_object; }
int aclDestroyTensor(Tensor *tensor) { forget(tensor); free(tensor); return 0; }
int aclDestroyIntArray(IntArray *array) { free(array); return 0; }
int aclDestroyScalar(Scalar *scalar) { free(scalar); return 0; }

int aclDestroyTensorList(TensorList *list) {
    for (uint64_t i = 0; list && i < list->count; i++) free(list->items[i]);
    forget(list);
    free(list);
    return 0;
}

// How torch_npu learns the size of an output that depends on the data.
int aclGetViewShape(Tensor *tensor, int64_t **sizes, uint64_t *dimensions) {
    *sizes = memcpy(malloc(sizeof tensor->sizes), tensor->sizes, sizeof tensor->sizes);
    *dimensions = tensor->dimensions;
    return 0;
}

// Values

static bool is_float(Tensor *t) { return t->dtype == FLOAT || t->dtype == HALF || t->dtype == BFLOAT16; }
static bool has_values(Tensor *t) { return t->elements <= (is_float(t) ? MOST_FLOATS : MOST_INTEGERS); }

// Element i in row-major order. Past the end it starts again, which broadcasts along leading dimensions.
static char *element(Tensor *t, int64_t i) {
    int64_t offset = 0;
    for (int d = t->dimensions - 1; d >= 0; i /= t->sizes[d--]) offset += i % t->sizes[d] * t->strides[d];
    return t->data + offset * width_of(t->dtype);
}

static double get(Tensor *t, int64_t i) { return t->elements && has_values(t) ? load(element(t, i), t->dtype) : 0; }
static void set(Tensor *t, int64_t i, double value) { store(element(t, i), t->dtype, value); }
static double scalar(Scalar *s) { return s->value; }

#define FILL(tensor, value) \
    for (int64_t i = 0; has_values(tensor) && i < ((Tensor *)(tensor))->elements; i++) set(tensor, i, value)

static void copy(void **a) { FILL(a[0], get(a[1], i)); }
static void cast(void **a) { FILL(a[2], get(a[0], i)); }
static void zero(void **a) { FILL(a[0], 0); }
static void one(void **a) { FILL(a[0], 1); }
static void fill(void **a) { FILL(a[0], scalar(a[1])); }
static void add(void **a) { FILL(a[3], get(a[0], i) + get(a[1], i) * scalar(a[2])); }
static void add_in_place(void **a) { FILL(a[0], get(a[0], i) + get(a[1], i) * scalar(a[2])); }
static void divide(void **a) { FILL(a[2], get(a[1], i) ? get(a[0], i) / get(a[1], i) : 0); }
static void pad(void **a) { FILL(a[3], i < ((Tensor *)a[0])->elements ? get(a[0], i) : 0); }

// Floats count as ones, so that a loss is the same under every layout.
static void sum(void **a) {
    Tensor *input = a[0], *output = a[4];
    IntArray *summed = a[1];
    bool counts = is_float(input) || !has_values(input);
    FILL(output, counts ? input->elements / output->elements : 0);
    if (counts || !has_values(output)) return;
    int mask = summed && summed->count ? 0 : -1;
    for (uint64_t k = 0; summed && k < summed->count; k++)
        mask |= 1 << (summed->items[k] + (summed->items[k] < 0) * input->dimensions);
    for (int64_t i = 0; i < input->elements; i++) {
        int64_t rest = i, place = 0, stride = 1;
        for (int d = input->dimensions - 1; d >= 0; rest /= input->sizes[d--])
            if (!(mask >> d & 1)) place += rest % input->sizes[d] * stride, stride *= input->sizes[d];
        set(output, place, get(output, place) + get(input, i));
    }
}

// Along the last dimension, whose places take turns. So every expert gets as many tokens.
static void top_k(void **a) {
    Tensor *input = a[0];
    FILL(a[5], 0);
    FILL(a[6], i % input->sizes[input->dimensions - 1]);
}

// Along the last dimension.
static void scatter(Tensor *output, Tensor *index, double value) {
    int64_t width = output->sizes[output->dimensions - 1], picks = index->sizes[index->dimensions - 1];
    for (int64_t i = 0; has_values(output) && i < index->elements; i++)
        set(output, i / picks * width + (uint64_t)get(index, i) % width, value);
}

static void scatter_value(void **a) { FILL(a[5], get(a[0], i)); scatter(a[5], a[2], scalar(a[3])); }
static void scatter_value_in_place(void **a) { scatter(a[0], a[2], scalar(a[3])); }

// Columns of a matrix of counts, as a rank picks its own experts'. Any other indexing gives zeros.
static void pick_columns(void **a) {
    Tensor *input = a[0], *output = a[2];
    TensorList *list = a[1];
    bool of_columns = !is_float(input) && input->dimensions == 2 && output->dimensions == 2 && list->count == 2 &&
                      list->items[1] && list->items[1]->elements == output->sizes[1];
    FILL(output, of_columns ? get(input, i / output->sizes[1] * input->sizes[1] + get(list->items[1], i)) : 0);
}

static void masked_select(void **a) {
    Tensor *mask = a[1], *output = a[2];
    output->elements = 0;
    for (int64_t i = 0; i < mask->elements; i++) output->elements += get(mask, i) != 0;
    output->sizes[0] = output->elements;
}

static const struct { const char *kernel; void (*compute)(void **); } VALUES[] = {
    {"aclnnInplaceCopy", copy}, {"aclnnCast", cast}, {"aclnnInplaceZero", zero}, {"aclnnInplaceOne", one},
    {"aclnnInplaceFillScalar", fill}, {"aclnnAdd", add}, {"aclnnInplaceAdd", add_in_place}, {"aclnnDiv", divide},
    {"aclnnConstantPadNd", pad}, {"aclnnReduceSum", sum}, {"aclnnTopk", top_k}, {"aclnnScatterValue", scatter_value},
    {"aclnnInplaceScatterValue", scatter_value_in_place}, {"aclnnMaskedSelect", masked_select},
    {"aclnnIndex", pick_columns},
};

// Launching

static void describe(FILE *line, Tensor *tensor) {
    static const char *const NAMES[] = {[FLOAT] = "fp32", [HALF] = "fp16", [BFLOAT16] = "bf16", [BOOL] = "bool"};
    fprintf(line, " %s[", tensor->dtype <= BFLOAT16 && NAMES[tensor->dtype] ? NAMES[tensor->dtype] : "int");
    for (int d = 0; d < tensor->dimensions; d++) fprintf(line, d ? ",%ld" : "%ld", tensor->sizes[d]);
    fputc(']', line);
}

// Called by the generated function of each kernel. Its signature is not known, so the arguments are read as
// words until every fresh tensor has been seen.
int launch(const char *kernel, void *first, va_list others) {
    void *arguments[MOST_ARGUMENTS] = {first};
    Tensor *last = NULL;
    char tensors[900] = "";
    FILE *line = fmemopen(tensors, sizeof tensors - 1, "w");
    for (int n = 0; n < MOST_ARGUMENTS && fresh_count; n++) {
        if (n) arguments[n] = va_arg(others, void *);
        for (int i = 0; i < fresh_count; i++) {
            if (fresh[i].object != arguments[n]) continue;
            TensorList *list = fresh[i].is_list ? arguments[n] : NULL;
            for (uint64_t k = 0; k < (list ? list->count : 1); k++)
                if (!list || list->items[k]) describe(line, last = list ? list->items[k] : arguments[n]);
            forget(arguments[n]);
            break;
        }
        // Scalars may follow the last tensor.
        for (int k = n + 1; !fresh_count && k < n + 3 && k < MOST_ARGUMENTS; k++)
            arguments[k] = va_arg(others, void *);
    }
    fresh_count = 0;
    fclose(line);
    log_line("%s%s", kernel, tensors);

    for (size_t i = 0; i < sizeof VALUES / sizeof *VALUES; i++)
        if (!strcmp(kernel, VALUES[i].kernel)) return VALUES[i].compute(arguments), 0;
    if (last && !strstr(kernel, "Inplace") && last->elements <= MOST_FLOATS) FILL(last, 0);
    return 0;
}

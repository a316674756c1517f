/* A whole call as one Python built-in: checks NumPy arrays against a plan, makes the results and
 * runs the program. It takes only dense arrays of shapes that Python has checked before, and
 * answers None to anything else. A second built-in runs a plan on bare addresses.
 *
 * It follows pool.c in one file, and lets Python's signal handlers run during a long call.
 * It needs no Python or NumPy header: direct.py fills in `tw_python` from their stable interfaces.
 */
#include <stdint.h>
#include <string.h>

typedef struct object object;

struct {
  intptr_t header; /* the bytes that every object starts with; the last word is its type */
  object *none, *tuple_type, *array_type, *byte_dtype;
  void (*retain)(object *), (*release)(object *);
  intptr_t (*tuple_size)(object *);
  object *(*tuple_item)(object *, intptr_t), *(*new_tuple)(intptr_t);
  int (*set_tuple_item)(object *, intptr_t, object *);
  void *(*bytes_data)(object *), *(*integer_value)(object *);
  object *(*call)(object *, const char *format, ...);
  void *(*drop_lock)(void), (*take_lock)(void *);
  int (*ensure_lock)(void), (*restore_lock)(int), (*check_signals)(void);
  object *(*new_array)(object *type, object *dtype, int rank, const int64_t *shape, void *strides,
                       void *data, int flags, object *);
  int (*set_base)(object *, object *);
  pthread_t main_thread;
} tw_python;
#define py tw_python

enum { SIGNAL_INTERVAL_NS = 100000000 };

/* Only the main thread runs handlers. It seldom asks, since it may have to wait for the lock. If a
 * handler raises, its exception stays set. */
static int handle_signals(void) {
  static int64_t due;
  if (!py.check_signals || !pthread_equal(pthread_self(), py.main_thread) || now() < due) return 0;
  const int state = py.ensure_lock(), has_raised = py.check_signals();
  py.restore_lock(state);
  due = now() + SIGNAL_INTERVAL_NS;
  return has_raised;
}

static void become_main(void) { py.main_thread = pthread_self(); }

__attribute__((constructor)) static void watch_signals(void) {
  is_interrupted = handle_signals;
  pthread_atfork(NULL, NULL, become_main);
}

/* An ndarray, after its header. */
typedef struct {
  char *data;
  int rank;
  int64_t *shape, *strides;
  object *base, *dtype;
  int flags;
} array_t;
enum { DENSE = 0x101, WRITABLE = 0x400, LINE = 64, STATUS_WORD = 2 };

/* An argument or a result. `word` is where the entry function takes its address. */
typedef struct {
  int64_t word, is_written, alias, bytes, itemsize;
  object *dtype;
  int64_t rank, shape[];
} buffer_t;

/* `words` are the entry function's. A buffer_t follows them for each argument and each result. */
typedef struct {
  int (*entry)(int64_t *);
  object *fail;
  int64_t returns_tuple, arguments, results, word_count, words[];
} plan_t;

static object *type_of(object *x) { return ((object **)((char *)x + py.header))[-1]; }

static array_t *fields(object *x) { return (array_t *)((char *)x + py.header); }

static const buffer_t *first_buffer(const plan_t *plan) {
  return (const buffer_t *)(plan->words + plan->word_count);
}

static const buffer_t *next_buffer(const buffer_t *buffer) {
  return (const buffer_t *)(buffer->shape + buffer->rank);
}

static int fits(object *x, const buffer_t *buffer) {
  if (type_of(x) != py.array_type) return 0;
  const array_t *array = fields(x);
  const int wanted = buffer->is_written ? DENSE | WRITABLE : DENSE;
  if (array->dtype != buffer->dtype || array->rank != buffer->rank) return 0;
  for (int dim = 0; dim < array->rank; dim++)
    if (array->shape[dim] != buffer->shape[dim]) return 0;
  return (array->flags & wanted) == wanted;
}

static int overlap(int64_t x, int64_t x_bytes, int64_t y, int64_t y_bytes) {
  return -x_bytes < x - y && x - y < y_bytes;
}

/* Finds each buffer's description, and its array: NULL for a result that is yet to be made. */
static int match(const plan_t *plan, object *args, object *out, const buffer_t **buffers,
                 object **arrays) {
  const int64_t count = plan->arguments + plan->results;
  const int has_several = type_of(out) == py.tuple_type;
  if (py.tuple_size(args) != plan->arguments) return 0;
  if (out != py.none && (has_several ? py.tuple_size(out) : 1) != plan->results) return 0;
  const buffer_t *buffer = first_buffer(plan);
  for (int64_t at = 0; at < count; at++, buffer = next_buffer(buffer)) {
    const int64_t result = at - plan->arguments;
    object *x = result < 0 ? py.tuple_item(args, at) : has_several ? py.tuple_item(out, result) : out;
    buffers[at] = buffer;
    arrays[at] = result >= 0 && x == py.none ? NULL : x;
    if (arrays[at] && (buffer->alias >= 0 || !fits(x, buffer))) return 0;
  }
  for (int64_t at = 0; at < count; at++)
    for (int64_t other = 0; arrays[at] && buffers[at]->is_written && other < count; other++)
      if (other != at && arrays[other] &&
          overlap((intptr_t)fields(arrays[at])->data, buffers[at]->bytes,
                  (intptr_t)fields(arrays[other])->data, buffers[other]->bytes))
        return 0;
  return 1;
}

/* An array that starts on a cache line. NumPy takes over each reference that it is given. */
static object *allocate(const buffer_t *buffer) {
  const int64_t size = buffer->bytes + LINE;
  py.retain(py.byte_dtype);
  object *raw = py.new_array(py.array_type, py.byte_dtype, 1, &size, NULL, NULL, 0, NULL);
  if (!raw) return NULL;
  char *data = fields(raw)->data + -(uintptr_t)fields(raw)->data % LINE;
  py.retain(buffer->dtype);
  object *array = py.new_array(py.array_type, buffer->dtype, buffer->rank, buffer->shape, NULL, data,
                               DENSE | WRITABLE, NULL);
  if (array && py.set_base(array, raw) == 0) return array;
  py.release(array ? array : raw);
  return NULL;
}

/* Runs the program with the interpreter's lock dropped. If it fails, an exception is set. */
static int enter(const plan_t *plan, int64_t *words) {
  void *thread = py.drop_lock();
  const int has_failed = plan->entry(words);
  py.take_lock(thread);
  if (has_failed && words[STATUS_WORD] != INTERRUPTED) py.call(plan->fail, "n", (intptr_t)words);
  return has_failed;
}

static object *perform(const plan_t *plan, const buffer_t **buffers, object **arrays) {
  object *results = py.new_tuple(plan->results);
  if (!results) return NULL;
  int64_t words[plan->word_count];
  memcpy(words, plan->words, sizeof words);
  for (int64_t at = 0; at < plan->arguments + plan->results; at++) {
    object *x = buffers[at]->alias >= 0 ? arrays[buffers[at]->alias] : arrays[at];
    if (at >= plan->arguments) {
      if (x) py.retain(x);
      else if (!(x = allocate(buffers[at]))) return py.release(results), NULL;
      py.set_tuple_item(results, at - plan->arguments, x);
    }
    words[buffers[at]->word] = (intptr_t)fields(x)->data;
  }
  if (enter(plan, words)) return py.release(results), NULL;
  if (plan->returns_tuple) return results;
  object *only = py.tuple_item(results, 0);
  py.retain(only);
  py.release(results);
  return only;
}

/* Takes a tuple of plans, each as bytes; a tuple of arguments; and `out`. */
static object *direct(object *self, object *const *given, intptr_t count) {
  for (intptr_t at = 0, plans = py.tuple_size(given[0]); at < plans; at++) {
    const plan_t *plan = py.bytes_data(py.tuple_item(given[0], at));
    const buffer_t *buffers[plan->arguments + plan->results + 1];
    object *arrays[plan->arguments + plan->results + 1];
    if (match(plan, given[1], given[2], buffers, arrays)) return perform(plan, buffers, arrays);
  }
  py.retain(py.none);
  return py.none;
}

/* Takes a plan, then the address of each argument and of each result. Gives the plan back, or None
 * if an address is misaligned, or a donated argument overlaps another. */
static object *at_addresses(object *self, object *const *given, intptr_t count) {
  const plan_t *plan = py.bytes_data(given[0]);
  int64_t words[plan->word_count];
  memcpy(words, plan->words, sizeof words);
  const buffer_t *buffer = first_buffer(plan);
  for (intptr_t at = 1; at < count; at++, buffer = next_buffer(buffer)) {
    words[buffer->word] = (intptr_t)py.integer_value(given[at]);
    if (words[buffer->word] & (buffer->itemsize - 1)) return py.retain(py.none), py.none;
  }
  buffer = first_buffer(plan);
  for (int64_t at = 0; at < plan->arguments; at++, buffer = next_buffer(buffer)) {
    const buffer_t *other = first_buffer(plan);
    for (int64_t n = 0; buffer->is_written && n < plan->arguments; n++, other = next_buffer(other))
      if (n != at && overlap(words[buffer->word], buffer->bytes, words[other->word], other->bytes))
        return py.retain(py.none), py.none;
  }
  if (enter(plan, words)) return NULL;
  py.retain(given[0]);
  return given[0];
}

/* PyMethodDefs, with METH_FASTCALL. */
const struct {
  const char *name;
  void *function;
  int flags;
  const char *doc;
} tw_direct = {"direct", direct, 0x80, NULL}, tw_at_addresses = {"direct", at_addresses, 0x80, NULL};

// The executor of launch plans in C. plan.py defines a plan, and python_executor.py does the same as this in Python.
//
// No plan raises an error of its own. Where anything is unusual, the call goes to the general path, which explains it.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <structmember.h>

// As in plan.py and driver_call.py.
enum { SAME, INTEGER, REAL, TENSOR };
enum { EITHER = -1, MOST_ARGUMENTS = 128, MOST_BYTES = 4096, MOST_PLANS = 64, ALIGNMENT = 16 };
typedef struct {
  uint32_t grid[3], block[3], lds_bytes;
  uint64_t stream;
} Config;

// Of DLPack 1's C exchange API, the parts that describe a tensor with no call into Python.
enum { DL_CUDA = 2, DL_ROCM = 10 };
typedef struct {
  char *data;
  int32_t device_type, device_id, rank, dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Description;
typedef int Describe(PyObject *, Description *);
typedef struct {
  uint32_t major, minor;
  void *others[4];
  Describe *describe;
} Exchange;

typedef struct {
  int kind, aligned, small, device;
  Describe *describe;
  // DLPack's code for `value`, once a tensor has shown it.
  int32_t dtype;
  PyObject *type, *value, *layout;
  long long low, high;
  double above, below;
} Guard;

typedef struct {
  int number, code, offset;
} Slot;

// Every reference is borrowed from the plan's tuple, which `Executor.plans` keeps beside this.
typedef struct {
  int positional, guard_count, slot_count, parameter_count, stream, like, takes_config;
  unsigned cluster;
  unsigned long long entry_point, function;
  PyObject *keywords, *device, *current_device, *current_stream, *template, *meta, *meta_names, *grid, *variables,
      *unchanged, *checks;
  PyObject *disjoint, *allocate, *after, *result;
  int offsets[MOST_ARGUMENTS];
  Slot slots[MOST_ARGUMENTS];
  Guard guards[];
} Plan;

// One call's values. What has been read of a tensor is kept for the next plan.
typedef struct {
  PyObject *values[MOST_ARGUMENTS];
  uint64_t bits[MOST_ARGUMENTS];
  const Guard *passed[MOST_ARGUMENTS];
} Call;

static struct {
  PyObject *data_ptr, *device, *dtype, *is_cuda, *nbytes, *ptr_range, *shape, *stride, *untyped_storage;
} names;

// Each of these returns 1 if its test holds. If it returns 0, an exception may be set.

static int equals(PyObject *made, PyObject *wanted) {
  int is_equal = made && PyObject_RichCompareBool(made, wanted, Py_EQ) == 1;
  Py_XDECREF(made);
  return is_equal;
}

static int to_unsigned(PyObject *made, uint64_t *result) {
  if (!made) return 0;
  *result = PyLong_AsUnsignedLongLong(made);
  Py_DECREF(made);
  return *result != (uint64_t)-1;
}

static int is_on_gpu(PyObject *tensor) {
  PyObject *is_cuda = PyObject_GetAttr(tensor, names.is_cuda);
  if (is_cuda) return Py_DECREF(is_cuda), is_cuda == Py_True;
  return PyErr_ExceptionMatches(PyExc_AttributeError) && (PyErr_Clear(), 1);
}

// As `extent_of` in facts.py.
static int has_size(PyObject *tensor, int small) {
  uint64_t bytes = UINT64_MAX;
  if (PyObject_HasAttr(tensor, names.ptr_range)) {
    if (!to_unsigned(PyObject_CallMethodNoArgs(tensor, names.ptr_range), &bytes)) return 0;
  } else if (PyObject_HasAttr(tensor, names.untyped_storage)) {
    PyObject *storage = PyObject_CallMethodNoArgs(tensor, names.untyped_storage);
    int is_known = storage && to_unsigned(PyObject_CallMethodNoArgs(storage, names.nbytes), &bytes);
    Py_XDECREF(storage);
    if (!is_known) return 0;
  }
  return (bytes <= INT32_MAX) == small;
}

static int has_layout(PyObject *tensor, PyObject *layout) {
  return equals(PyObject_GetAttr(tensor, names.shape), PyTuple_GET_ITEM(layout, 0)) &&
         equals(PyObject_CallMethodNoArgs(tensor, names.stride), PyTuple_GET_ITEM(layout, 1)) &&
         equals(PyObject_GetAttr(tensor, names.device), PyTuple_GET_ITEM(layout, 2));
}

static int has_items(PyObject *tuple, const int64_t *items, int count) {
  if (!items || PyTuple_GET_SIZE(tuple) != count) return 0;
  while (count--)
    if (PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, count)) != items[count]) return 0;
  return 1;
}

static int has_dtype(const Guard *guard, PyObject *tensor) {
  return equals(PyObject_GetAttr(tensor, names.dtype), guard->value);
}

// Checks a tensor's dtype, place and layout, and reads its address.
static int read_tensor(Guard *guard, PyObject *tensor, uint64_t *address) {
  PyObject *layout = guard->layout;
  Description it;
  if (guard->describe && guard->describe(tensor, &it)) {
    PyErr_Clear();  // DLPack cannot describe every dtype.
  } else if (guard->describe && (it.device_type == DL_CUDA || it.device_type == DL_ROCM) && it.rank) {
    if (!guard->dtype || it.dtype != guard->dtype) {
      if (!has_dtype(guard, tensor)) return 0;
      if ((it.dtype >> 8 & 0xff) >= 16) guard->dtype = it.dtype;  // Some of torch's narrower dtypes share a code.
    }
    *address = (uint64_t)it.data + it.byte_offset;
    return !layout || (it.device_id == guard->device && has_items(PyTuple_GET_ITEM(layout, 0), it.shape, it.rank) &&
                       has_items(PyTuple_GET_ITEM(layout, 1), it.strides, it.rank));
  }
  return has_dtype(guard, tensor) && (layout ? has_layout(tensor, layout) : is_on_gpu(tensor)) &&
         to_unsigned(PyObject_CallMethodNoArgs(tensor, names.data_ptr), address);
}

static int is_tensor(Guard *guard, Call *call, int at) {
  PyObject *tensor = call->values[at];
  const Guard *passed = call->passed[at];
  if (!passed || passed->value != guard->value || passed->small != guard->small || guard->layout) {
    call->passed[at] = NULL;
    if (!read_tensor(guard, tensor, &call->bits[at])) return 0;
    if (guard->small != EITHER && !has_size(tensor, guard->small)) return 0;
    call->passed[at] = guard->layout ? NULL : guard;
  }
  return call->bits[at] >= (uint64_t)guard->low;
}

static int is_same(PyObject *value, PyObject *wanted) {
  if (value == wanted) return 1;
  if (PyFloat_CheckExact(value)) {
    double first = PyFloat_AS_DOUBLE(value), second = PyFloat_AS_DOUBLE(wanted);
    return first == second && !signbit(first) == !signbit(second);
  }
  return (PyLong_CheckExact(value) || PyUnicode_CheckExact(value)) &&
         PyObject_RichCompareBool(value, wanted, Py_EQ) == 1;
}

static int passes(Guard *guard, Call *call, int at) {
  PyObject *value = call->values[at];
  if ((PyObject *)Py_TYPE(value) != guard->type) return 0;
  if (guard->kind == SAME) return is_same(value, guard->value);
  if (guard->kind == REAL) return guard->above < PyFloat_AS_DOUBLE(value) && PyFloat_AS_DOUBLE(value) < guard->below;
  if (guard->kind == INTEGER) {
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (overflow || number < guard->low || number > guard->high) return 0;
    call->bits[at] = number;
  } else if (!is_tensor(guard, call, at)) {
    return 0;
  }
  return guard->aligned == EITHER || guard->aligned == (call->bits[at] % ALIGNMENT == 0);
}

#define FOR_EACH(item, tuple)                                                                                       \
  for (PyObject **item = &PyTuple_GET_ITEM(tuple, 0); item < &PyTuple_GET_ITEM(tuple, 0) + PyTuple_GET_SIZE(tuple); \
       item++)
#define FIELD(item, at) PyTuple_GET_ITEM(*(item), at)

static int conditions_hold(const Plan *plan, const Call *call) {
  FOR_EACH (item, plan->variables) {
    PyObject *value = PyDict_GetItemWithError(FIELD(item, 0), FIELD(item, 1));
    if ((value ? value : Py_None) != FIELD(item, 2)) return 0;
  }
  FOR_EACH (item, plan->unchanged)
    if (PyObject_RichCompareBool(FIELD(item, 0), FIELD(item, 1), Py_EQ) != 1) return 0;
  FOR_EACH (item, plan->checks)
    if (!equals(PyObject_CallNoArgs(*item), Py_True)) return 0;
  FOR_EACH (item, plan->disjoint) {
    int64_t distance = call->bits[PyLong_AsLong(FIELD(item, 0))] - call->bits[PyLong_AsLong(FIELD(item, 2))];
    if (-PyLong_AsLongLong(FIELD(item, 1)) < distance && distance < PyLong_AsLongLong(FIELD(item, 3))) return 0;
  }
  return plan->current_device == Py_None || equals(PyObject_CallNoArgs(plan->current_device), plan->device);
}

static int read_axes(PyObject *grid, uint32_t axes[3]) {
  int is_sequence = PyTuple_CheckExact(grid) || PyList_CheckExact(grid), overflow;
  Py_ssize_t rank = is_sequence ? PySequence_Fast_GET_SIZE(grid) : 1;
  if (rank < 1 || rank > 3) return 0;
  for (int at = 0; at < 3; at++) {
    PyObject *item = at >= rank ? NULL : is_sequence ? PySequence_Fast_GET_ITEM(grid, at) : grid;
    long long size = !item ? 1 : PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
    if (size < 1 || size > UINT32_MAX) return 0;
    axes[at] = size;
  }
  return 1;
}

static int read_grid(const Plan *plan, const Call *call, PyObject *grid, uint32_t axes[3]) {
  if (plan->grid != Py_None) return read_axes(plan->grid, axes);
  if (!PyCallable_Check(grid)) return read_axes(grid, axes);
  PyObject *meta = PyDict_Copy(plan->meta);
  for (Py_ssize_t at = 0; meta && at < PyTuple_GET_SIZE(plan->meta_names); at++) {
    PyObject *name = PyTuple_GET_ITEM(plan->meta_names, at);
    if (name != Py_None && PyDict_SetItem(meta, name, call->values[at])) Py_CLEAR(meta);
  }
  PyObject *made = meta ? PyObject_CallOneArg(grid, meta) : NULL;
  int is_valid = made && read_axes(made, axes);
  Py_XDECREF(meta);
  Py_XDECREF(made);
  return is_valid;
}

static void fill(const Slot *slot, const Plan *plan, const Call *call, char *to) {
  if (slot->code == 'f' || slot->code == 'd') {
    int is_real = plan->guards[slot->number].kind == REAL;
    double wide = is_real ? PyFloat_AS_DOUBLE(call->values[slot->number]) : (double)(int64_t)call->bits[slot->number];
    float narrow = wide;
    slot->code == 'f' ? memcpy(to, &narrow, 4) : memcpy(to, &wide, 8);
    return;
  }
  // The guard has checked that it fits, and the low bytes come first.
  switch (Py_TOLOWER(slot->code)) {
    case 'b':
      memcpy(to, &call->bits[slot->number], 1);
      break;
    case 'h':
      memcpy(to, &call->bits[slot->number], 2);
      break;
    case 'i':
      memcpy(to, &call->bits[slot->number], 4);
      break;
    default:
      memcpy(to, &call->bits[slot->number], 8);
  }
}

static int launch(const Plan *plan, const Call *call, PyObject *grid) {
  _Alignas(128) union {
    Config config;
    char bytes[MOST_BYTES];
  } buffer;
  void *parameters[MOST_ARGUMENTS];
  Config *config = &buffer.config;
  memcpy(buffer.bytes, PyBytes_AS_STRING(plan->template), PyBytes_GET_SIZE(plan->template));
  if (!read_grid(plan, call, grid, config->grid) || (uint64_t)config->grid[0] * plan->cluster > UINT32_MAX) return 0;
  config->grid[0] *= plan->cluster;
  if (plan->stream >= 0)
    config->stream = call->bits[plan->stream];
  else if (!to_unsigned(PyObject_CallOneArg(plan->current_stream, plan->device), &config->stream))
    return 0;
  for (int at = 0; at < plan->slot_count; at++)
    fill(&plan->slots[at], plan, call, buffer.bytes + plan->slots[at].offset);
  for (int at = 0; at < plan->parameter_count; at++) parameters[at] = buffer.bytes + plan->offsets[at];

  typedef int WithConfig(Config *, void *, void **, void **);
  typedef int WithSizes(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                        void **);
  void *function = (void *)plan->function;
  uint32_t *size = config->grid, *block = config->block;
  PyThreadState *thread = PyEval_SaveThread();  // The driver waits while the GPU's queue is full.
  int status = plan->takes_config
                   ? ((WithConfig *)plan->entry_point)(config, function, parameters, NULL)
                   : ((WithSizes *)plan->entry_point)(function, size[0], size[1], size[2], block[0], block[1], block[2],
                                                      config->lds_bytes, (void *)config->stream, parameters, NULL);
  PyEval_RestoreThread(thread);
  return !status;
}

// Returns 1 if it has launched, and then sets `result`, to NULL if counting failed.
static int attempt(Plan *plan, Call *call, int positional, PyObject *keywords, PyObject *grid, PyObject **result) {
  int named = keywords ? PyTuple_GET_SIZE(keywords) : 0, at;
  if (positional != plan->positional || named != PyTuple_GET_SIZE(plan->keywords)) return 0;
  for (at = 0; at < named; at++)
    if (PyObject_RichCompareBool(PyTuple_GET_ITEM(keywords, at), PyTuple_GET_ITEM(plan->keywords, at), Py_EQ) != 1)
      return 0;
  for (at = 0; at < positional + named; at++)
    if (!passes(&plan->guards[at], call, at)) return 0;

  PyObject *outputs = NULL;
  if (plan->allocate != Py_None) {
    if (!(outputs = PyObject_CallOneArg(plan->allocate, call->values[plan->like]))) return 0;
    FOR_EACH (output, outputs) {
      call->values[at] = *output;
      call->passed[at] = NULL;
      if (!passes(&plan->guards[at], call, at)) break;
      at++;
    }
  }
  int has_launched = at == plan->guard_count && conditions_hold(plan, call) && launch(plan, call, grid);
  if (has_launched && (plan->after == Py_None || equals(PyObject_CallNoArgs(plan->after), Py_None)))
    *result = Py_NewRef(!outputs                         ? plan->result
                        : PyTuple_GET_SIZE(outputs) == 1 ? PyTuple_GET_ITEM(outputs, 0)
                                                         : outputs);
  Py_XDECREF(outputs);
  return has_launched;
}

typedef struct {
  PyObject_HEAD
  vectorcallfunc vectorcall;
  PyObject *plans, *fallback;
  // The search starts at the plan that served last.
  Py_ssize_t last;
} Executor;

static PyObject *execute(Executor *self, PyObject *const *arguments, size_t flags, PyObject *keywords) {
  Py_ssize_t positional = PyVectorcall_NARGS(flags) - 1,
             given = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  if (positional >= 0 && given <= MOST_ARGUMENTS) {
    Call call;
    for (Py_ssize_t at = 0; at < given; at++) call.values[at] = arguments[at + 1], call.passed[at] = NULL;
    PyObject *plans = Py_NewRef(self->plans), *result = NULL;  // Another thread may replace them.
    Py_ssize_t count = PyTuple_GET_SIZE(plans), at = self->last;
    for (Py_ssize_t tried = 0; tried < count; tried++, at++) {
      at = at < count ? at : 0;
      Plan *plan = (Plan *)PyBytes_AS_STRING(PyTuple_GET_ITEM(PyTuple_GET_ITEM(plans, at), 1));
      int has_launched = attempt(plan, &call, positional, keywords, arguments[0], &result);
      if (has_launched || (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))) {
        self->last = at;
        Py_DECREF(plans);
        return result;
      }
      PyErr_Clear();
    }
    Py_DECREF(plans);
  }
  return self->fallback == Py_None ? Py_NewRef(Py_None)
                                   : PyObject_Vectorcall(self->fallback, arguments, flags, keywords);
}

static PyObject *executor_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  PyObject *fallback;
  Executor *self = PyArg_ParseTuple(arguments, "O", &fallback) ? (Executor *)type->tp_alloc(type, 0) : NULL;
  if (!self) return NULL;
  self->vectorcall = (vectorcallfunc)execute;
  self->plans = PyTuple_New(0);
  self->fallback = Py_NewRef(fallback);
  return (PyObject *)self;
}

static int executor_traverse(Executor *self, visitproc visit, void *arg) {
  Py_VISIT(self->plans);
  Py_VISIT(self->fallback);
  return 0;
}

static int executor_clear(Executor *self) {
  Py_XSETREF(self->plans, PyTuple_New(0));
  Py_XSETREF(self->fallback, Py_NewRef(Py_None));
  return 0;
}

static void executor_dealloc(Executor *self) {
  PyObject_GC_UnTrack(self);
  Py_XDECREF(self->plans);
  Py_XDECREF(self->fallback);
  Py_TYPE(self)->tp_free(self);
}

static PyTypeObject ExecutorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "build_farm.runtime.plans.c_executor.Executor",
    .tp_basicsize = sizeof(Executor),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Executor, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = executor_new,
    .tp_traverse = (traverseproc)executor_traverse,
    .tp_clear = (inquiry)executor_clear,
    .tp_dealloc = (destructor)executor_dealloc,
    .tp_members = (PyMemberDef[]){{"plans", T_OBJECT_EX, offsetof(Executor, plans)}, {NULL}},
};

static int read_guard(PyObject *source, int device, Guard *guard) {
  PyObject *low, *high, *capsule;
  if (!PyArg_ParseTuple(source, "iOOOOiiOO", &guard->kind, &guard->type, &guard->value, &low, &high, &guard->aligned,
                        &guard->small, &guard->layout, &capsule))
    return 0;
  const Exchange *exchange = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  guard->describe = exchange && exchange->major == 1 ? exchange->describe : NULL;
  guard->device = device, guard->dtype = 0;
  guard->layout = guard->layout == Py_None ? NULL : guard->layout;
  if (guard->kind == REAL)
    guard->above = PyFloat_AsDouble(low), guard->below = PyFloat_AsDouble(high);
  else
    guard->low = PyLong_AsLongLong(low), guard->high = PyLong_AsLongLong(high);
  return !PyErr_Occurred();
}

// Returns bytes that hold a `Plan`. `make_plan` has checked the limits.
static PyObject *prepare(PyObject *module, PyObject *source) {
  Plan head;
  PyObject *guards, *slots, *offsets, *unused;
  if (!PyArg_ParseTuple(source, "iOOOOO(KpKISOOOO)OOOOi(OOO)OOiOO", &head.positional, &head.keywords, &guards,
                        &head.device, &head.current_device, &head.current_stream, &head.entry_point, &head.takes_config,
                        &head.function, &head.cluster, &head.template, &offsets, &unused, &unused, &unused, &slots,
                        &head.meta, &head.meta_names, &head.grid, &head.stream, &head.variables, &head.unchanged,
                        &head.checks, &head.disjoint, &head.allocate, &head.like, &head.after, &head.result))
    return NULL;
  head.guard_count = PyTuple_Size(guards), head.slot_count = PyTuple_Size(slots);
  head.parameter_count = PyTuple_Size(offsets);
  PyObject *bytes =
      PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(NULL, sizeof(Plan) + head.guard_count * sizeof(Guard));
  if (!bytes) return NULL;
  Plan *plan = memcpy(PyBytes_AS_STRING(bytes), &head, sizeof(Plan));
  int is_valid = 1;
  for (int at = 0; at < plan->parameter_count; at++) plan->offsets[at] = PyLong_AsLong(PyTuple_GET_ITEM(offsets, at));
  for (int at = 0; is_valid && at < plan->guard_count; at++)
    is_valid = read_guard(PyTuple_GET_ITEM(guards, at), PyLong_AsLong(plan->device), &plan->guards[at]);
  for (Slot *slot = plan->slots; is_valid && slot < plan->slots + plan->slot_count; slot++)
    is_valid =
        PyArg_ParseTuple(PyTuple_GET_ITEM(slots, slot - plan->slots), "iCi", &slot->number, &slot->code, &slot->offset);
  if (!is_valid) Py_CLEAR(bytes);
  return bytes;
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "build_farm.runtime.plans.c_executor",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"prepare", prepare, METH_O}, {NULL}},
};

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit_c_executor(void) {
  PyObject *module = PyModule_Create(&definition);
  if (module && INTERN(data_ptr) && INTERN(device) && INTERN(dtype) && INTERN(is_cuda) && INTERN(nbytes) &&
      INTERN(ptr_range) && INTERN(shape) && INTERN(stride) && INTERN(untyped_storage) &&
      !PyModule_AddType(module, &ExecutorType) && !PyModule_AddIntMacro(module, MOST_PLANS))
    return module;
  Py_XDECREF(module);
  return NULL;
}

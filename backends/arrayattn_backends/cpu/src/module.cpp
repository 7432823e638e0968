// The Python binding. kernel.py is its only caller, and lists the arguments in the same order.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <initializer_list>
#include <new>
#include <vector>

#include "calls.h"

namespace arrayattn {
namespace {

std::vector<const InstructionSet*> usable_instruction_sets() {
    std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
    if (avx2 && avx512 && kAvx512.name) sets.push_back(&kAvx512);
    if (avx2 && kAvx2.name) sets.push_back(&kAvx2);
#endif
    sets.push_back(&kBaseline);
    return sets;
}

const std::vector<const InstructionSet*> usable = usable_instruction_sets();  // the best first

struct PythonError {};

// Reads a call's arguments in order, and holds its buffers. Every array's dtype and shape are
// checked, so that a mistake in Python cannot become a stray read or write.
class Arguments {
public:
    Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), count_(count) {}
    ~Arguments() {
        for (int i = 0; i < held_; ++i) PyBuffer_Release(&buffers_[i]);
    }

    Index integer(Index least = 0) {
        const Index value = PyLong_AsLongLong(next());
        if (PyErr_Occurred()) throw PythonError();
        require(value >= least, "is too small");
        return value;
    }
    double real() {
        const double value = PyFloat_AsDouble(next());
        if (PyErr_Occurred()) throw PythonError();
        return value;
    }

    // The arguments that every call starts with.
    const Kernels& header(int& threads, Shape& shape) {
        const std::size_t set = integer();
        require(set < usable.size(), "is no instruction set");
        format_ = integer() == sizeof(double) ? 'd' : 'f';
        threads = static_cast<int>(integer(1));
        shape = {integer(1), integer(1), integer(1), integer(1),
                 integer(1), integer(1), integer(1), integer(1)};
        require(shape.heads % shape.key_heads == 0 && shape.heads % shape.value_heads == 0,
                "has key or value heads that do not divide the query heads");
        return format_ == 'd' ? usable[set]->float64 : usable[set]->float32;
    }

    // An axis of size one broadcasts. The format defaults to the call's dtype.
    Array input(std::initializer_list<Index> shape, char format = 0) {
        return array(shape, format ? format : format_, PyBUF_RECORDS_RO);
    }
    Array optional(std::initializer_list<Index> shape, char format = 0) {
        return skip_none() ? Array{} : input(shape, format);
    }
    Array result(std::initializer_list<Index> shape, bool wanted = true) {
        if (!wanted) return require(skip_none(), "should be None"), Array{};
        return array(shape, format_, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | PyBUF_WRITABLE);
    }

    bool done() const { return position_ == count_; }

    void require(bool condition, const char* complaint) const {
        if (condition) return;
        PyErr_Format(PyExc_ValueError, "CPU kernel argument %zd %s", position_, complaint);
        throw PythonError();
    }

private:
    PyObject* next() {
        require(!done(), "is followed by too few others");
        return items_[position_++];
    }

    bool skip_none() {
        if (done() || items_[position_] != Py_None) return false;
        ++position_;
        return true;
    }

    Array array(std::initializer_list<Index> shape, char format, int flags) {
        Py_buffer& buffer = buffers_[held_];
        if (PyObject_GetBuffer(next(), &buffer, flags) != 0) throw PythonError();
        ++held_;
        require(buffer.format[0] == format && !buffer.format[1],
                "has the wrong dtype or alignment");
        require(buffer.ndim == static_cast<int>(shape.size()), "has the wrong number of axes");
        Array array{buffer.buf, {}};
        for (int axis = 0; axis < buffer.ndim; ++axis) {
            const Index expected = shape.begin()[axis], size = buffer.shape[axis];
            require(size == expected || (size == 1 && !(flags & PyBUF_WRITABLE)),
                    "has the wrong shape");
            array.stride[axis] = buffer.strides[axis] / buffer.itemsize;
            if (size == 1 && expected > 1) array.stride[axis] = 0;
        }
        return array;
    }

    PyObject* const* items_;
    Py_ssize_t count_, position_ = 0;
    char format_ = 'f';
    Py_buffer buffers_[24];
    int held_ = 0;
};

template <class Call>
void run_without_gil(void (*kernel)(const Call&), const Call& call) {
    struct Released {
        PyThreadState* state = PyEval_SaveThread();
        ~Released() noexcept(false) { PyEval_RestoreThread(state); }  // may end a daemon thread
    } released;
    kernel(call);
}

void pairwise(Arguments& in) {
    PairwiseCall call{};
    const Kernels& kernels = in.header(call.threads, call.shape);
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    call.left = in.integer(), call.right = in.integer();
    call.q = in.input({B, H, Nq, D});
    call.k = in.input({B, Hk, Nk, D});
    call.v = in.input({B, Hv, Nk, Dv});
    call.key_mask = in.optional({B, Nk}, '?');
    call.rule = static_cast<Rule>(in.integer());
    if (call.rule == Rule::kDotProduct) {
        call.scale = in.real();
        call.alibi = in.optional({H});
    } else {
        call.scale = 1;
        call.noise = in.input({6, H});
        call.omega = in.optional({H, D / 2}, 'd');
        call.key_times = in.optional({B, Nk, 1}, 'd');
        call.query_times = in.optional({B, Nq, 1}, 'd');
        in.require(!call.key_times.data == !call.query_times.data, "should come with key times");
        call.rotate_values = in.integer(), call.far_field = in.integer();
        in.require(!call.omega.data || D % 2 == 0, "rotates an odd width");
        in.require(!call.rotate_values || (call.omega.data && D == Dv), "cannot rotate the values");
    }
    call.cotangent = in.optional({B, H, Nq, Dv});
    if (call.cotangent.data) {
        call.out = in.input({B, H, Nq, Dv});
        call.peak = in.input({B, H, Nq}), call.total = in.input({B, H, Nq});
        call.d_q = in.result({B, H, Nq, D});
        call.d_k = in.result({B, H, Nk, D});
        call.d_v = in.result({B, H, Nk, Dv});
        call.d_alibi = in.result({B, H}, call.alibi.data);
        call.d_noise = in.result({B, 6, H}, call.noise.data);
        call.d_omega = in.result({B, H, D / 2}, call.omega.data);
    } else {
        call.out = in.result({B, H, Nq, Dv});
        call.peak = in.result({B, H, Nq}), call.total = in.result({B, H, Nq});
    }
    run_without_gil(kernels.pairwise, call);
}

void factorised(Arguments& in) {
    FactorisedCall call{};
    const Kernels& kernels = in.header(call.threads, call.shape);
    const auto [B, H, Hk, Hv, Nq, Nk, D, Dv] = call.shape;
    call.causal = in.integer(), call.most_segments = in.integer(1);
    in.require(!call.causal || Nq == Nk, "is causal with more or fewer queries than keys");
    call.q = in.input({B, H, Nq, D});
    call.k = in.input({B, Hk, Nk, D});
    call.v = in.input({B, Hk, Nk, Dv});
    call.key_mask = in.optional({B, Nk}, '?');
    call.s = in.optional({B, H, Nq, D});
    if (call.s.data) {
        call.order = in.integer();
        call.theta = in.input({H, call.order + 1});
        call.recurrence = in.input({call.order, 3}, 'd');
    }
    call.cotangent = in.optional({B, H, Nq, Dv});
    Summary& given = call.cotangent.data ? call.summary : call.past;
    given.peak = in.optional({B, Hk, D});
    if (given.peak.data)
        given.total = in.input({B, Hk, D}), given.values = in.input({B, Hk, D, Dv});
    if (call.cotangent.data) {
        in.require(given.peak.data, "should be a summary");
        call.d_q = in.result({B, H, Nq, D});
        call.d_k = in.result({B, H, Nk, D});
        call.d_v = in.result({B, H, Nk, Dv});
        call.d_s = in.result({B, H, Nq, D}, call.s.data);
        call.d_theta = in.result({call.most_segments, B, H, call.order + 1}, call.s.data);
    } else {
        call.out = in.result({B, H, Nq, Dv});
        call.summary = {in.result({B, Hk, D}), in.result({B, Hk, D}), in.result({B, Hk, D, Dv})};
    }
    run_without_gil(kernels.factorised, call);
}

void pursuit(Arguments& in) {
    PursuitCall call{};
    const Kernels& kernels = in.header(call.threads, call.shape);
    const std::initializer_list<Index> shape{call.shape.batch, call.shape.heads, call.shape.keys,
                                             call.shape.width};
    call.k = in.input(shape), call.low = in.optional(shape), call.pending = in.optional(shape);
    call.threshold = in.input({call.shape.batch, call.shape.heads, call.shape.keys, 1});
    call.d_cleaned = in.optional(shape);
    if (call.d_cleaned.data) {
        call.d_next = in.optional(shape);
        call.d_k = in.result(shape);
        call.d_low = in.result(shape, call.low.data);
        call.d_pending = in.result(shape, call.low.data);
        const bool shared = in.integer();  // one threshold for all the rows of a head
        call.d_threshold =
            in.result({call.shape.batch, call.shape.heads, shared ? 1 : call.shape.keys, 1});
        if (shared) call.d_threshold.stride[2] = 0;
    } else {
        call.cleaned = in.result(shape), call.next = in.result(shape);
    }
    run_without_gil(kernels.pursuit, call);
}

void rpc(Arguments& in) {
    RpcCall call{};
    PairwiseCall& attention = call.attention;
    const Kernels& kernels = in.header(attention.threads, attention.shape);
    const auto [B, H, Hk, Hv, Nq, N, D, Dv] = attention.shape;
    in.require(Hk == H && Hv == H && Nq == N && Dv == D, "should give k and v one shape");
    attention.left = N, attention.right = in.integer() ? 0 : N;
    attention.k = in.input({B, H, N, D}), attention.v = in.input({B, H, N, D});
    attention.key_mask = in.optional({B, N}, '?');
    attention.scale = in.real();
    call.iterations = in.integer(1), call.weight = in.real(), call.inverse = in.integer();
    attention.out = in.result({B, H, N, D});
    run_without_gil(kernels.rpc, call);
}

template <void (*Function)(Arguments&)>
PyObject* bound(PyObject*, PyObject* const* items, Py_ssize_t count) {
    try {
        Arguments arguments(items, count);
        Function(arguments);
        Py_RETURN_NONE;
    } catch (const PythonError&) {
        return nullptr;
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

template <void (*Function)(Arguments&)>
PyMethodDef method(const char* name) {
    const auto untyped = reinterpret_cast<void (*)()>(bound<Function>);
    return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

PyObject* instruction_sets(PyObject*, PyObject*) {
    PyObject* names = PyTuple_New(usable.size());
    for (std::size_t i = 0; names && i < usable.size(); ++i) {
        PyObject* name = PyUnicode_FromString(usable[i]->name);
        if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
    }
    return names;
}

PyMethodDef methods[] = {method<pairwise>("pairwise"),
                         method<factorised>("factorised"),
                         method<pursuit>("pursuit"),
                         method<rpc>("rpc"),
                         {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
                         {}};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace arrayattn

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&arrayattn::module); }

#include "arguments.h"

#include <cstring>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "runtime.h"

namespace arrayattn {
namespace {

#if defined(__x86_64__)
// The processor is asked directly, because under zig `__builtin_cpu_supports` always says no.
struct Cpuid {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

int count_instruction_sets() {
    if (!has_all(Cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA)) return kBaseline + 1;
    constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
    unsigned saved;  // the registers that the operating system keeps for each thread
    asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    const unsigned features = Cpuid(7, 0).b;
    if (!has_all(saved, kAvxRegisters) || !has_all(features, bit_AVX2)) return kBaseline + 1;
    const bool avx512 = has_all(features, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    return avx512 && has_all(saved, kAvx512Registers) ? kAvx512 + 1 : kAvx2 + 1;
}

bool find_bfloat16_products() {
    constexpr unsigned kAvx512Bf16 = 1 << 5;  // older compilers have no name for it
    return has_all(Cpuid(7, 1).a, kAvx512Bf16);
}
#else
int count_instruction_sets() { return kBaseline + 1; }
bool find_bfloat16_products() { return false; }
#endif

// A format may spell out this machine's byte order, as those of arrays read from files do.
bool holds(const Py_buffer& buffer, const char* letters, Index itemsize) {
    constexpr char kOwnOrder = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';
    const char* format = buffer.format;
    if (*format == kOwnOrder || *format == '=' || *format == '@') ++format;
    return buffer.itemsize == itemsize && format[0] && !format[1] && std::strchr(letters, *format);
}

bool holds(const Py_buffer& buffer, Dtype dtype, bool is_double) {
    if (dtype == Dtype::kBool) return holds(buffer, "?", 1);
    if (dtype == Dtype::kFloat16) return !is_double && holds(buffer, "e", 2);
    if (dtype == Dtype::kBfloat16) return !is_double && holds(buffer, "H", 2);
    if (dtype == Dtype::kInt32) return holds(buffer, "il", 4);
    if (dtype == Dtype::kInt64) return holds(buffer, "lq", 8);
    return is_double || dtype == Dtype::kFloat64 ? holds(buffer, "d", 8) : holds(buffer, "f", 4);
}

class WithoutGil {
public:
    ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }  // may end a daemon thread

    // Runs the handlers of any signals that have come, and says whether one raised an exception.
    static bool handler_raised(void* self) {
        PyThreadState*& state = static_cast<WithoutGil*>(self)->state_;
        PyEval_RestoreThread(state);
        const bool raised = PyErr_CheckSignals() != 0;
        state = PyEval_SaveThread();
        return raised;
    }

private:
    PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace

const int usable_instruction_sets = count_instruction_sets();
const bool has_bfloat16_products = find_bfloat16_products();

const char* name_of(InstructionSet set) {
#ifdef __aarch64__
    if (set == kBaseline) return "neon";
#endif
    return set == kAvx512 ? "avx512" : set == kAvx2 ? "avx2" : "baseline";
}

Arguments::Arguments(PyObject* dictionary) {
    require(PyDict_Check(dictionary), "arguments", "should be a dictionary");
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(dictionary, &position, &key, &value);) {
        if (value == Py_None) continue;
        require(count_ < kMostEntries, "arguments", "has too many entries");
        Entry& entry = entries_[count_++];
        entry.name = PyUnicode_AsUTF8AndSize(key, &entry.length);
        if (!entry.name) throw PythonError();
        entry.value = value, entry.was_read = entry.has_buffer = false;
    }
}

Arguments::~Arguments() {
    for (int i = 0; i < count_; ++i) {
        if (entries_[i].has_buffer) PyBuffer_Release(&entries_[i].buffer);
    }
}

void Arguments::require(bool condition, Name name, const char* complaint) const {
    if (condition) return;
    PyErr_Format(PyExc_ValueError, "the CPU kernel's `%s` %s", std::string(name).c_str(),
                 complaint);
    throw PythonError();
}

// Arguments are mostly read in the order in which they came, so a search starts at the last find.
Arguments::Entry* Arguments::find(Name name) {
    for (int left = count_, i = next_; left > 0; --left, i = i + 1 == count_ ? 0 : i + 1) {
        const Entry& entry = entries_[i];
        if (entry.name[0] == name[0] && Name(entry.name, entry.length) == name) {
            return &entries_[next_ = i];
        }
    }
    return nullptr;
}

Arguments::Entry& Arguments::read(Name name) {
    Entry* const entry = find(name);
    require(entry, name, "is missing");
    entry->was_read = true;
    return *entry;
}

Index Arguments::integer(Name name, Index least) {
    const Index value = PyLong_AsLongLong(read(name).value);
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    require(value >= least, name, "is too small");
    return value;
}

double Arguments::real(Name name) {
    const double value = PyFloat_AsDouble(read(name).value);
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    return value;
}

const Py_buffer& Arguments::buffer(Name name) {
    Entry& entry = read(name);
    if (!entry.has_buffer && PyObject_GetBuffer(entry.value, &entry.buffer, PyBUF_RECORDS_RO)) {
        throw PythonError();
    }
    entry.has_buffer = true;
    return entry.buffer;
}

Index Arguments::size(Name name, int axis) {
    const Py_buffer& x = buffer(name);
    require(axis < x.ndim, name, "has too few axes");
    return x.shape[axis];
}

Shape Arguments::shape(Name q, Name k, Name v) {
    const auto sizes = [this](Name name) {
        const Py_buffer& x = buffer(name);
        require(x.ndim == 4, name, "has the wrong number of axes");
        require(x.shape[0] && x.shape[1] && x.shape[2] && x.shape[3], name, "is empty");
        return x.shape;
    };
    is_double_ = buffer(q).itemsize == sizeof(double);
    const Py_ssize_t *queries = sizes(q), *keys = sizes(k), *values = sizes(v);
    require(queries[1] % keys[1] == 0 && queries[1] % values[1] == 0, q,
            "has heads that those of the keys or values do not divide");
    return {queries[0], queries[1], keys[1], values[1], queries[2], keys[2], queries[3], values[3]};
}

Array Arguments::input(Name name, Sizes sizes, Dtype dtype) {
    return array(name, sizes, dtype, false);
}

Data Arguments::data(Name name, Sizes sizes) {
    if (buffer(name).itemsize != 2) return {input(name, sizes), Format::kWorking};
    if (holds(buffer(name), "e", 2)) return {input(name, sizes, Dtype::kFloat16), Format::kFloat16};
    return {input(name, sizes, Dtype::kBfloat16), Format::kBfloat16};
}

Array Arguments::result(Name name, Sizes sizes, bool wanted, Dtype dtype) {
    return wanted ? array(name, sizes, dtype, true) : Array{};
}

Array Arguments::array(Name name, Sizes sizes, Dtype dtype, bool is_result) {
    const Py_buffer& x = buffer(name);
    require(holds(x, dtype, is_double_), name, "has the wrong dtype");
    require(x.ndim == static_cast<int>(sizes.size()), name, "has the wrong number of axes");
    require(!is_result || !x.readonly, name, "is read-only");
    Array array{x.buf, {}};
    Index elements = 1, address_bits = reinterpret_cast<std::uintptr_t>(x.buf);
    for (int axis = x.ndim - 1; axis >= 0; --axis) {
        const Index expected = sizes.begin()[axis], size = x.shape[axis];
        require(size == expected || (size == 1 && !is_result), name, "has the wrong shape");
        if (size > 1) address_bits |= x.strides[axis];
        array.stride[axis] = size > 1 ? x.strides[axis] / x.itemsize : expected > 1 ? 0 : elements;
        require(!is_result || array.stride[axis] == elements, name, "is not contiguous");
        elements *= size;
    }
    require(elements == 0 || (address_bits & (x.itemsize - 1)) == 0, name, "is not aligned");
    return array;
}

void Arguments::launch(const void* record, void (*kernel)(const void*, InstructionSet, bool)) {
    const Index rank = integer("instruction_set");  // the best is 0
    require(rank < usable_instruction_sets, "instruction_set", "is too large");
    const bool hears_signals = flag("hears_signals");
    for (int i = 0; i < count_; ++i) {
        require(entries_[i].was_read, entries_[i].name, "does not belong in this call");
    }
    try {
        WithoutGil released;
        const Watch watch(hears_signals ? WithoutGil::handler_raised : nullptr, &released);
        kernel(record, InstructionSet(usable_instruction_sets - 1 - rank), is_double_);
    } catch (const Interrupted&) {
        throw PythonError();
    }
}

}  // namespace arrayattn

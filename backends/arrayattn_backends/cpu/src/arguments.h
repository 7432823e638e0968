// Reads a dictionary of named arguments from Python, and runs a kernel on them.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <initializer_list>
#include <string_view>

#include "calls.h"

namespace arrayattn {

// Thrown once Python's exception is set.
struct PythonError {};

// kWorking is the call's own dtype, float32 or float64. bfloat16 comes as uint16.
enum class Dtype { kWorking, kFloat64, kInt64, kInt32, kBool, kFloat16, kBfloat16 };

// Holds the call's buffers. Every array's dtype and shape are checked, so that a mistake in Python
// cannot become a stray read or write. None is the same as no argument, and one that nothing reads
// is an error.
class Arguments {
public:
    using Name = std::string_view;
    using Sizes = std::initializer_list<Index>;

    explicit Arguments(PyObject* dictionary);
    ~Arguments();
    Arguments(const Arguments&) = delete;

    bool has(Name name) { return find(name); }
    Index integer(Name, Index least = 0);
    double real(Name);
    bool flag(Name name) { return has(name) && integer(name); }
    int threads() { return static_cast<int>(integer("threads", 1)); }

    // The size of one axis of an array.
    Index size(Name, int axis);
    // Read from these three arrays. The first one's dtype becomes the call's.
    Shape shape(Name q = "q", Name k = "k", Name v = "v");

    // An axis of size one broadcasts.
    Array input(Name, Sizes, Dtype = Dtype::kWorking);
    Array optional(Name name, Sizes sizes, Dtype dtype = Dtype::kWorking) {
        return has(name) ? input(name, sizes, dtype) : Array{};
    }
    Data data(Name, Sizes);  // an input that may have 16 bits
    // An array that is not `wanted` must be absent.
    Array result(Name, Sizes, bool wanted = true, Dtype = Dtype::kWorking);

    void require(bool condition, Name, const char* complaint) const;

    // Without the GIL. It ends early, with Python's exception, if a signal's handler raises one.
    template <class Call>
    void run(const Call& call) {
        launch(&call, [](const void* record, InstructionSet set, bool is_double) {
            const Call& call = *static_cast<const Call*>(record);
#if defined(__x86_64__)
            if (set == kAvx512) return run_kernel<kAvx512>(call, is_double);
            if (set == kAvx2) return run_kernel<kAvx2>(call, is_double);
#endif
            run_kernel<kBaseline>(call, is_double);
        });
    }

private:
    struct Entry {
        const char* name;
        Py_ssize_t length;
        PyObject* value;
        bool was_read, has_buffer;
        Py_buffer buffer;
    };
    static constexpr int kMostEntries = 200;

    Entry* find(Name);
    Entry& read(Name);
    const Py_buffer& buffer(Name);
    Array array(Name, Sizes, Dtype, bool is_result);
    void launch(const void* record, void (*kernel)(const void*, InstructionSet, bool is_double));

    Entry entries_[kMostEntries];
    int count_ = 0, next_ = 0;
    bool is_double_ = false;
};

// How many instruction sets this processor runs. Each needs those before it.
extern const int usable_instruction_sets;
extern const bool has_bfloat16_products;  // beside AVX-512
const char* name_of(InstructionSet);

// The module's functions, each in its engine's *_binding.cpp.
void call_pairwise(Arguments&);
void call_pursuit(Arguments&);
void call_rpc(Arguments&);
void call_recurrent(Arguments&);
void call_factorised(Arguments&);
void call_rotary(Arguments&);
void call_gram(Arguments&);

}  // namespace arrayattn

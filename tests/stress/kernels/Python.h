// As much of Python's C API as module.cpp uses, so that runner.cpp can call it with no interpreter.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

using Py_ssize_t = std::int64_t;

// A number or an array.
struct PyObject {
    std::int64_t integer = 0;
    double real = 0;
    std::string format;
    std::vector<Py_ssize_t> shape, strides;
    Py_ssize_t itemsize = 0, offset = 0;
    std::vector<char> bytes;  // from the lowest element to the highest, and no more
    bool is_result = false;
};

inline PyObject none;
#define Py_None (&none)
#define Py_RETURN_NONE return Py_None

inline long long PyLong_AsLongLong(PyObject* x) { return x->integer; }
inline double PyFloat_AsDouble(PyObject* x) { return x->real; }

struct Py_buffer {
    void* buf;
    const char* format;
    int ndim;
    const Py_ssize_t *shape, *strides;
    Py_ssize_t itemsize;
};
enum { PyBUF_WRITABLE = 1, PyBUF_RECORDS_RO = 0, PyBUF_C_CONTIGUOUS = 0, PyBUF_FORMAT = 0 };

inline int PyObject_GetBuffer(PyObject* x, Py_buffer* view, int flags) {
    x->is_result = flags & PyBUF_WRITABLE;
    *view = {x->bytes.data() + x->offset, x->format.c_str(), static_cast<int>(x->shape.size()),
             x->shape.data(),             x->strides.data(), x->itemsize};
    return 0;
}
inline void PyBuffer_Release(Py_buffer*) {}

// Any error ends the runner.
[[noreturn]] void fail(const char* format, ...);
#define PyErr_Format(type, ...) fail(__VA_ARGS__)
inline PyObject* PyErr_NoMemory() { fail("out of memory"); }
inline bool PyErr_Occurred() { return false; }

struct PyThreadState;
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}

// For `instruction_sets`, whose names the runner reads from `usable` instead.
inline PyObject* PyTuple_New(Py_ssize_t) { return nullptr; }
inline PyObject* PyUnicode_FromString(const char*) { return nullptr; }
inline int PyTuple_SetItem(PyObject*, Py_ssize_t, PyObject*) { return -1; }
#define Py_CLEAR(x) (x = nullptr)

using PyCFunction = PyObject* (*)(PyObject*, PyObject*);
enum { METH_FASTCALL, METH_NOARGS, PyModuleDef_HEAD_INIT };
struct PyMethodDef {
    const char* name;
    PyCFunction function;
    int flags;
    const char* doc;
};
struct PyModuleDef {
    int head;
    const char *name, *doc;
    Py_ssize_t size;
    PyMethodDef* methods;
    void *slots, *traverse, *clear, *free;
};
#define PyMODINIT_FUNC PyModuleDef*
inline PyModuleDef* PyModuleDef_Init(PyModuleDef* module) { return module; }

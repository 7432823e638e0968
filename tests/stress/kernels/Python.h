// As much of Python's C API as the binding uses, so that runner.cpp needs no interpreter.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

using Py_ssize_t = std::int64_t;

// A number, a name, an array or a dictionary.
struct PyObject {
    std::int64_t integer = 0;
    double real = 0;
    std::string name, format;
    std::vector<Py_ssize_t> shape, strides;
    Py_ssize_t itemsize = 0, offset = 0;
    std::vector<char> bytes;  // from the lowest element to the highest, and no more
    bool is_writable = false;
    std::vector<PyObject*> entries;  // each with its own name
};

inline PyObject none;
#define Py_None (&none)
inline PyObject* Py_NewRef(PyObject* x) { return x; }

inline long long PyLong_AsLongLong(PyObject* x) { return x->integer; }
inline double PyFloat_AsDouble(PyObject* x) { return x->real; }

inline bool PyDict_Check(PyObject*) { return true; }
inline bool PyDict_Next(PyObject* x, Py_ssize_t* position, PyObject** key, PyObject** value) {
    if (*position == static_cast<Py_ssize_t>(x->entries.size())) return false;
    return *key = *value = x->entries[(*position)++];
}
inline const char* PyUnicode_AsUTF8AndSize(PyObject* x, Py_ssize_t* size) {
    *size = x->name.size();
    return x->name.c_str();
}

struct Py_buffer {
    void* buf;
    const char* format;
    int ndim;
    const Py_ssize_t *shape, *strides;
    Py_ssize_t itemsize;
    bool readonly;
};
enum { PyBUF_RECORDS_RO };

inline int PyObject_GetBuffer(PyObject* x, Py_buffer* view, int) {
    *view = {x->bytes.data() + x->offset,
             x->format.c_str(),
             static_cast<int>(x->shape.size()),
             x->shape.data(),
             x->strides.data(),
             x->itemsize,
             !x->is_writable};
    return 0;
}
inline void PyBuffer_Release(Py_buffer*) {}

// A refusal goes back to the caller. Any other error ends the runner.
void refuse(const char* format, ...);
[[noreturn]] void fail(const char* format, ...);
#define PyErr_Format(type, ...) refuse(__VA_ARGS__)
inline PyObject* PyErr_NoMemory() { fail("out of memory"); }
inline bool PyErr_Occurred() { return false; }

inline int PyErr_CheckSignals() { return 0; }

struct PyThreadState;
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}

// For `instruction_sets`, whose names the runner reads from `name_of` instead.
inline PyObject* PyTuple_New(Py_ssize_t) { return nullptr; }
inline PyObject* PyUnicode_FromString(const char*) { return nullptr; }
inline int PyTuple_SetItem(PyObject*, Py_ssize_t, PyObject*) { return -1; }
#define Py_CLEAR(x) (x = nullptr)

using PyCFunction = PyObject* (*)(PyObject*, PyObject*);
enum { METH_O, METH_NOARGS, PyModuleDef_HEAD_INIT };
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
PyMODINIT_FUNC PyInit__native();
inline PyModuleDef* PyModuleDef_Init(PyModuleDef* module) { return module; }

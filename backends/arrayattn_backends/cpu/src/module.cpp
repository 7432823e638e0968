// The Python module. Each function takes one dictionary of named arguments.
#include "arguments.h"

#include <new>

namespace arrayattn {
namespace {

template <void (*Function)(Arguments&)>
PyObject* bound(PyObject*, PyObject* dictionary) {
    try {
        Arguments arguments(dictionary);
        Function(arguments);
        return Py_NewRef(Py_None);  // newer headers' Py_RETURN_NONE would be wrong on Python 3.11
    } catch (const PythonError&) {
        return nullptr;
    } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
    }
}

// The best first.
PyObject* instruction_sets(PyObject*, PyObject*) {
    const int count = usable_instruction_sets;
    PyObject* names = PyTuple_New(count);
    for (int i = 0; names && i < count; ++i) {
        PyObject* name = PyUnicode_FromString(name_of(InstructionSet(count - 1 - i)));
        if (!name || PyTuple_SetItem(names, i, name) != 0) Py_CLEAR(names);
    }
    return names;
}

PyMethodDef methods[] = {{"pairwise", bound<call_pairwise>, METH_O, nullptr},
                         {"pursuit", bound<call_pursuit>, METH_O, nullptr},
                         {"rpc", bound<call_rpc>, METH_O, nullptr},
                         {"recurrent", bound<call_recurrent>, METH_O, nullptr},
                         {"factorised", bound<call_factorised>, METH_O, nullptr},
                         {"rotary", bound<call_rotary>, METH_O, nullptr},
                         {"gram", bound<call_gram>, METH_O, nullptr},
                         {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
                         {}};

PyModuleDef module = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace arrayattn

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&arrayattn::module); }

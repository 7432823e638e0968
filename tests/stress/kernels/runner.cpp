// The extension as a program: it reads calls from bridge.py, and writes back their results.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "module.cpp"

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    std::vfprintf(stderr, format, values);
    std::fputc('\n', stderr);
    std::_Exit(1);
}

namespace {

template <class T = std::int64_t>
T receive() {
    T x;
    if (std::fread(&x, sizeof x, 1, stdin) != 1) fail("the call ends early");
    return x;
}

template <class List>
List receive_list() {
    List x(receive(), 0);
    if (!x.empty() && std::fread(x.data(), sizeof x[0], x.size(), stdin) != x.size()) {
        fail("the call ends early");
    }
    return x;
}

template <class Bytes>
void send(const Bytes& x) {
    const std::int64_t size = x.size();
    std::fwrite(&size, sizeof size, 1, stdout);
    if (size) std::fwrite(x.data(), 1, size, stdout);
}

enum Kind { kNone, kNumber, kArray };

struct Argument : PyObject {
    const Kind kind = static_cast<Kind>(receive());

    Argument() {
        if (kind == kNumber) integer = receive(), real = receive<double>();
        if (kind != kArray) return;
        format = receive_list<std::string>();
        shape = receive_list<std::vector<Py_ssize_t>>();
        strides = receive_list<std::vector<Py_ssize_t>>();
        itemsize = receive(), offset = receive();
        bytes = receive_list<std::vector<char>>();
    }
};
using Arguments = std::vector<Argument>;

void call(const std::string& name, Arguments& arguments) {
    const PyMethodDef* method = PyInit__native()->methods;
    while (method->name != name) ++method;
    std::vector<PyObject*> items;
    for (Argument& x : arguments) items.push_back(x.kind == kNone ? Py_None : &x);
    using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
    const auto untyped = reinterpret_cast<void (*)()>(method->function);
    reinterpret_cast<FastCall>(untyped)(nullptr, items.data(), items.size());
}

// Several callers make the same call at once, each on its own copy, and must get the same bits.
void serve() {
    const auto name = receive_list<std::string>();
    const std::size_t callers = receive();
    const Arguments given(receive());
    std::vector<Arguments> copies(callers, given);
    std::vector<std::thread> others;
    for (std::size_t i = 1; i < callers; ++i) {
        others.emplace_back([&, i] { call(name, copies[i]); });
    }
    call(name, copies[0]);
    for (std::thread& other : others) other.join();

    for (std::size_t i = 0; i < given.size(); ++i) {
        const Argument& first = copies[0][i];
        for (const Arguments& copy : copies) {
            if (copy[i].bytes != first.bytes) fail("callers disagree on argument %zu", i + 1);
        }
        if (!first.is_result && first.bytes != given[i].bytes) fail("input %zu changed", i + 1);
        first.is_result ? send(first.bytes) : send(std::string());
    }
}

}  // namespace

int main() {
    std::string names;
    for (const auto* set : arrayattn::usable) names += set->name + std::string(" ");
    send(names);
    for (std::fflush(stdout); std::ungetc(std::getc(stdin), stdin) != EOF; std::fflush(stdout)) {
        serve();
    }
}

// A sum of polynomials in a basis with a three-term recurrence, for AGF's filter in both engines.
#pragma once

#include "shuffles.h"

namespace arrayattn {
namespace {

// T_n = (a x + b) T_(n-1) - c T_(n-2), and its coefficient. A term of zeros follows the last.
template <class T>
struct Term {
    T a, b, c, theta;
};

// By Clenshaw's recurrence, from the highest order down.
template <class V, class T>
ARRAYATTN_INLINE V series(const Term<T>* terms, Index order, V x) {
    V sum(terms[order].theta), previous(0);
    for (const Term<T>* term = terms + order; term > terms; --term) {
        const V next =
            (V(term->a) * x + V(term->b)) * sum + (V(term[-1].theta) - V(term[1].c) * previous);
        previous = sum, sum = next;
    }
    return sum;
}

// Calls visit(n, T_n(x), its slope) for n from 1 to the order.
template <class V, class T, class Visit>
ARRAYATTN_INLINE void each_polynomial(const Term<T>* terms, Index order, V x, Visit visit) {
    V basis(1), slope(0), last_basis(0), last_slope(0);
    for (Index n = 1; n <= order; ++n) {
        const V a(terms[n].a), minus(terms[n].c), line = a * x + V(terms[n].b);
        const V next_slope = line * slope + (a * basis - minus * last_slope);
        const V next_basis = line * basis - minus * last_basis;
        last_slope = slope, last_basis = basis, slope = next_slope, basis = next_basis;
        visit(n, basis, slope);
    }
}

}  // namespace
}  // namespace arrayattn

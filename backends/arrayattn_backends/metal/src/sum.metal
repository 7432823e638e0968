// A sum that keeps its rounding error (Kahan), so that long documents do not drift.
struct Sum {
    float value, excess;

    INLINE void add(float x) thread {
        const float before = value, term = x - excess;
        value = before + term;
        excess = (value - before) - term;
    }
};

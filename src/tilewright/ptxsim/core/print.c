/* A kernel's printf, of numbers. Its reads are checked, and not counted. */

static u64 peek(Warp *w, int lane, int space, u64 address, u32 size) {
    Request r;
    begin_request(&r, w, READ, size);
    return read_value(reach(&r, lane, space, address, size, NULL), size);
}

/* Prints the conversion that starts at `*format`, and moves both addresses past it. */
static void print_number(Warp *w, int lane, u64 *format, u64 *values) {
    char spec[16] = "%";
    size_t length = 1;
    do spec[length] = peek(w, lane, SPACE_GENERIC, ++*format, 1);
    while (spec[length] && strchr("+- #.0123456789l", spec[length]) && ++length < sizeof spec - 2);
    char kind = spec[length];
    if (!kind || !strchr("%cdiuoxXeEfgG", kind))
        fail(w, lane, FAULT_UNSUPPORTED, NO_PC, "prints `%s`, which is not simulated", spec);
    if (kind == '%') return (void)putchar('%');
    bool is_double = strchr("eEfgG", kind), is_long = strchr(spec, 'l');
    u32 size = is_double || is_long ? 8 : 4;
    *values = (*values + size - 1) / size * size + size;
    union { u64 bits; double real; } value = {peek(w, lane, SPACE_GENERIC, *values - size, size)};
    if (is_double) printf(spec, value.real);
    else if (is_long) printf(spec, value.bits);
    else printf(spec, (int)value.bits);
}

OP(print) {
    EACH_LANE(lane, lanes) {
        u64 format = peek(w, lane, in->space, address_of(w, in, in->arg[0], 0, lane), 8);
        u64 values = peek(w, lane, in->space, address_of(w, in, in->arg[1], 1, lane), 8);
        for (int letter; (letter = peek(w, lane, SPACE_GENERIC, format, 1)); format++) {
            if (letter == '%') print_number(w, lane, &format, &values);
            else putchar(letter);
        }
    }
    fflush(stdout);
}

/* Softmax along each row. `other` holds the exponential for each distance below the row's
 * largest code, and real[0] is floor(1 / output scale). y may be x. */

static int softmax(const struct qopt_call *call, size_t part, size_t parts)
{
    const struct qopt_plan *plan = call->plan;
    const size_t length = call->x.channels;
    const float *exponentials = (const float *)call->other.data;
    const double levels = plan->real[0];
    int32_t *v = qopt_scratch(round_up(length, PANEL) * (sizeof *v + sizeof(float)));
    if (!v)
        return 1;
    float *terms = (float *)(v + round_up(length, PANEL));

    struct range mine = share(call->x.rows, 1, part, parts);
    for (size_t row = mine.begin; row < mine.end; row++) {
        widen(call->x.data + row * call->x.stride, plan->type[0], 0, length, v);
        int32_t largest = INT32_MIN;
        for (size_t i = 0; i < length; i++)
            largest = v[i] > largest ? v[i] : largest;
        float sum = 0; /* in this order: the bits depend on it */
        for (size_t i = 0; i < length; i++)
            sum += terms[i] = exponentials[largest - v[i]];
        for (size_t i = 0; i < length; i++) {
            double share_of_levels = terms[i] * levels / sum;
            share_of_levels = share_of_levels < 0x1p30 ? share_of_levels : 0x1p30;
            v[i] = (int32_t)(share_of_levels + 0x1p52 - 0x1p52); /* ties to even */
        }
        store_span(&plan->output, 0, v, length, 0, call->y.data + row * call->y.stride,
                   call->y.size);
    }
    return 0;
}

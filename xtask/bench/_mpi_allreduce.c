/* Times MPI_Allreduce as `shardwright bench` times ours: the median over batches of the slowest
 * rank's mean time for a call.
 *
 * usage: PROGRAM in-place|out-of-place ROTATE BYTES  prints the seconds for BYTES, taking turns
 *            among as many buffers as make up ROTATE bytes
 *        PROGRAM sum LEAVES_FILE LEAVES RESULT_FILE  adds f32 leaves, dealt evenly to the ranks */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 15 };
static const double BATCH_SECONDS = 0.01, WARM_UP_SECONDS = 0.15;

struct buffers {
    float *inputs, *outputs; /* There are no inputs in place. */
    size_t count, stride, turns, turn;
};

static double batch(struct buffers *all, int calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++) {
        all->turn = all->turn + 1 < all->turns ? all->turn + 1 : 0;
        size_t at = all->turn * all->stride;
        const void *input = all->inputs ? all->inputs + at : MPI_IN_PLACE;
        MPI_Allreduce(input, all->outputs + at, all->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each buffer starts a cache line, as ours do. */
static float *filled(size_t count) {
    float *values = aligned_alloc(64, sizeof(float) * count);
    for (size_t i = 0; i < count; i++) values[i] = 1.0f + i % 7;
    return values;
}

static double median_seconds(int in_place, size_t count, size_t rotate) {
    size_t stride = (count + 15) / 16 * 16, turns = rotate > stride ? (rotate + stride - 1) / stride : 1;
    struct buffers all = {in_place ? NULL : filled(stride * turns), filled(stride * turns), count, stride, turns, 0};
    int calls = 1;
    for (double warm = 0; warm < WARM_UP_SECONDS;) {
        double seconds = batch(&all, calls), fitting = BATCH_SECONDS / seconds;
        warm += seconds * calls;
        calls = fitting < 1 ? 1 : fitting > 4.0 * calls ? 4 * calls : fitting;
    }
    double times[BATCHES];
    for (int i = 0; i < BATCHES; i++) times[i] = batch(&all, calls);
    qsort(times, BATCHES, sizeof(double), ascending);
    free(all.inputs);
    free(all.outputs);
    return times[BATCHES / 2];
}

/* The usual way: each rank adds its own leaves from left to right, and MPI adds the ranks. */
static void sum(const char *leaves_path, int leaves, const char *result_path, int rank, int ranks) {
    FILE *file = fopen(leaves_path, "rb");
    if (!file) MPI_Abort(MPI_COMM_WORLD, 1);
    fseek(file, 0, SEEK_END);
    size_t count = ftell(file) / sizeof(float) / leaves;
    float *leaf = malloc(sizeof(float) * count), *total = calloc(count, sizeof(float));
    fseek(file, sizeof(float) * count * (leaves / ranks * rank), SEEK_SET);
    for (int i = 0; i < leaves / ranks; i++) {
        if (fread(leaf, sizeof(float), count, file) != count) MPI_Abort(MPI_COMM_WORLD, 1);
        for (size_t j = 0; j < count; j++) total[j] += leaf[j];
    }
    MPI_Allreduce(MPI_IN_PLACE, total, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        FILE *result = fopen(result_path, "wb");
        if (!result || fwrite(total, sizeof(float), count, result) != count || fclose(result))
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc == 5 && !strcmp(argv[1], "sum")) {
        sum(argv[2], atoi(argv[3]), argv[4], rank, ranks);
    } else {
        size_t rotate = atol(argv[2]) / sizeof(float), count = atol(argv[3]) / sizeof(float);
        double seconds = median_seconds(!strcmp(argv[1], "in-place"), count, rotate);
        if (rank == 0) printf("%.9g\n", seconds);
    }
    return MPI_Finalize();
}

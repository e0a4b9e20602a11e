/* Classifies a handwritten digit.
 *
 * usage: classify MODEL IMAGE
 *
 * IMAGE is a binary PGM file of 28 by 28 pixels, white on black.
 */
#include <stdio.h>

#include <demitasse.h>

enum { SIDE = 28, CLASSES = 10 };

static int read_image(const char *path, float *pixels) {
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        return 0;
    }
    unsigned char bytes[SIDE * SIDE];
    int width, height, white;
    int is_read = fscanf(file, "P5 %5d %5d %5d%*c", &width, &height, &white) == 3 &&
                  width == SIDE && height == SIDE && white == 255 &&
                  fread(bytes, sizeof bytes, 1, file) == 1;
    fclose(file);
    if (!is_read) {
        fprintf(stderr, "%s: not an 8-bit binary PGM image of 28 by 28 pixels\n", path);
        return 0;
    }
    for (int i = 0; i < SIDE * SIDE; i++) pixels[i] = bytes[i] / 255.0f;
    return 1;
}

static DemitasseStatus score(const DemitasseModel *model, const float *pixels, float *scores) {
    const DemitassePort *inputs, *outputs;
    size_t input_count, output_count;
    DemitasseStatus status = demitasse_inputs(model, &inputs, &input_count);
    if (status == DEMITASSE_OK) status = demitasse_outputs(model, &outputs, &output_count);
    if (status != DEMITASSE_OK) return status;

    const size_t shape[] = {1, 1, SIDE, SIDE};
    DemitasseInput input = {
        .name = input_count > 0 ? inputs[0].name : "",
        .dtype = DEMITASSE_FLOAT32,
        .rank = 4,
        .shape = shape,
        .data = pixels,
        .size = SIDE * SIDE * sizeof *pixels,
    };
    DemitasseOutput output = {
        .name = output_count > 0 ? outputs[0].name : "",
        .data = scores,
        .capacity = CLASSES * sizeof *scores,
    };
    return demitasse_run(model, &input, 1, &output, 1);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: classify MODEL IMAGE\n");
        return 2;
    }
    float pixels[SIDE * SIDE], scores[CLASSES] = {0};
    if (!read_image(argv[2], pixels)) return 1;

    DemitasseModel *model;
    DemitasseStatus status = demitasse_load(argv[1], /* threads */ 2, /* max_memory */ 0, &model);
    if (status == DEMITASSE_OK) status = score(model, pixels, scores);
    demitasse_free(model);
    if (status != DEMITASSE_OK) {
        fprintf(stderr, "error: %s\n", demitasse_last_error());
        return 1;
    }

    int best = 0;
    for (int digit = 1; digit < CLASSES; digit++) {
        if (scores[digit] > scores[best]) best = digit;
    }
    printf("%d\n", best);
    return 0;
}

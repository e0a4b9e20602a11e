// Continues a sequence of tokens with a GGUF language model, always taking the likeliest.
//
// usage: continue MODEL.gguf COUNT TOKEN...

#include <demitasse.h>
#include <stdio.h>
#include <stdlib.h>

static void check(DemitasseStatus status) {
    if (status != DEMITASSE_OK) {
        fprintf(stderr, "error: %s\n", demitasse_last_error());
        exit(1);
    }
}

static uint32_t likeliest(const DemitasseSession *session) {
    const float *logits;
    size_t count, best = 0;
    check(demitasse_session_logits(session, &logits, &count));
    for (size_t token = 1; token < count; token++) {
        if (logits[token] > logits[best]) best = token;
    }
    return (uint32_t)best;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s MODEL.gguf COUNT TOKEN...\n", argv[0]);
        return 2;
    }
    size_t length = (size_t)argc - 3;
    uint32_t *prompt = malloc(length * sizeof *prompt);
    if (!prompt) return 1;
    for (size_t at = 0; at < length; at++) prompt[at] = (uint32_t)strtoul(argv[3 + at], NULL, 10);

    DemitasseLanguageModel *model;
    DemitasseSession *session;
    check(demitasse_language_load(argv[1], NULL, &model));
    check(demitasse_session_new(model, &session));
    check(demitasse_session_feed(session, prompt, length));
    for (int left = atoi(argv[2]); left > 0; left--) {
        uint32_t token = likeliest(session);
        printf("%lu\n", (unsigned long)token);
        if (left > 1) check(demitasse_session_feed(session, &token, 1));
    }
    demitasse_session_free(session);
    demitasse_language_free(model);
    free(prompt);
    return 0;
}

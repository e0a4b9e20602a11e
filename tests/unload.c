/* Runs the digit classifier from a library that it opens and closes. Prints the process's threads
 * after the run, and at the end. */
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <time.h>

#include <demitasse.h>

#define CALL(name) ((__typeof__(name) *)dlsym(library, #name))

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int count = 0;
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

int main(int argc, char **argv) {
    static float pixels[3 * 28 * 28];
    const size_t shape[] = {3, 1, 28, 28};
    DemitasseInput input = {"x", DEMITASSE_FLOAT32, 4, shape, pixels, sizeof pixels};
    DemitasseModel *model;

    void *library = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library || CALL(demitasse_load)(argv[2], 3, 0, &model) != DEMITASSE_OK) return 1;
    if (CALL(demitasse_run)(model, &input, 1, NULL, 0) != DEMITASSE_OK) return 1;
    printf("%d\n", count_threads());
    CALL(demitasse_free)(model);
    if (dlclose(library) != 0) return 1;

    /* The kernel lists a thread for a moment after it has been joined. */
    const struct timespec moment = {.tv_nsec = 10000000};
    for (int tries = 0; tries < 200 && count_threads() > 1; tries++) nanosleep(&moment, NULL);
    printf("%d\n", count_threads());
    return 0;
}

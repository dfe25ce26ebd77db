/* Preloaded into a test's Redis, this has the server start a day in the past.
 *
 * Only time() is shifted, and only until the event loop first runs. So the server's uptime is
 * affected, but neither TIME nor any expiry.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/epoll.h>
#include <time.h>

static volatile time_t shift = 24 * 3600;

time_t time(time_t *result) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    now.tv_sec -= shift;
    if (result) *result = now.tv_sec;
    return now.tv_sec;
}

int epoll_wait(int poller, struct epoll_event *events, int most, int timeout) {
    static int (*real)(int, struct epoll_event *, int, int);
    if (!real) real = dlsym(RTLD_NEXT, "epoll_wait");
    shift = 0;
    return real(poller, events, most, timeout);
}

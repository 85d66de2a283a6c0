// Each thread is a coroutine. A wave runs as far as it can before the next one starts, so a missing barrier shows.
#include "lanes.h"

#include <math.h>
#include <stdlib.h>
#include <ucontext.h>

namespace lanes {
namespace {

enum State { Ready, Gathering, AtBarrier, Done };
struct Thread {
  ucontext_t context;
  State state;
  float value;
  char stack[32 << 10];
} threads[1024];
ucontext_t scheduler;
int current, lanes_in_wave;
bool paused, direct;
float gathered[64];
void (*work)(void*);
void* work_argument;

void pause(State state) {
  if (direct) abort();  // a thread synchronises though the first one never did
  paused = true;
  threads[current].state = state;
  swapcontext(&threads[current].context, &scheduler);
}

void prepare(Thread& thread) {
  getcontext(&thread.context);
  thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
  thread.context.uc_link = &scheduler;
  thread.state = Ready;
  makecontext(&thread.context, [] { work(work_argument), threads[current].state = Done; }, 0);
}

// Runs a wave until all its lanes are at a barrier or done.
void advance(int first, int end) {
  for (bool again = true; again;) {
    for (current = first; current < end; ++current)
      if (threads[current].state == Ready) swapcontext(&scheduler, &threads[current].context);
    again = false;
    for (int i = first; i < first + lanes_in_wave; ++i) {
      const bool here = i < end && threads[i].state == Gathering;
      gathered[i - first] = here ? threads[i].value : NAN;
      if (here) threads[i].state = Ready, again = true;
    }
  }
}

}  // namespace

int width() { return lanes_in_wave; }
int self() { return current; }
void barrier() { pause(AtBarrier); }

const float* gather(float value) {
  threads[current].value = value;
  pause(Gathering);
  return gathered;
}

void run(int count, void (*body)(void*), void* argument) {
  if (count > 1024) abort();
  lanes_in_wave = atoi(getenv("IRIS_TEST_LANES"));
  work = body, work_argument = argument, paused = direct = false, current = 0;
  prepare(threads[0]);
  swapcontext(&scheduler, &threads[0].context);
  if (!paused) {  // plain calls are far quicker
    for (direct = true, current = 1; current < count; ++current) body(argument);
    return;
  }
  for (int i = 1; i < count; ++i) prepare(threads[i]);
  for (bool again = true; again;) {
    for (int first = 0; first < count; first += lanes_in_wave)
      advance(first, first + lanes_in_wave < count ? first + lanes_in_wave : count);
    again = false;
    for (int i = 0; i < count; ++i)
      if (threads[i].state == AtBarrier) threads[i].state = Ready, again = true;
  }
}

}  // namespace lanes

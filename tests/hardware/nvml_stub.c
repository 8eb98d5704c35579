/* Stands in for libnvidia-ml.so.1: four cards, whose readings follow from their numbers.
   NVML_STUB names what goes wrong. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, NO_DRIVER = 9, GPU_LOST = 15 };
typedef unsigned long long total;

static int is(const char *fault) {
    const char *chosen = getenv("NVML_STUB");
    return chosen && !strcmp(chosen, fault);
}

int nvmlInitWithFlags(unsigned flags) { return is("no driver") ? NO_DRIVER : OK; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
const char *nvmlErrorString(int code) { return "stub error"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) {
    *card = uuid[strlen(uuid) - 1] - '0' + 1;
    return strncmp(uuid, "GPU-", 4) || *card > 4 ? NOT_FOUND : OK;
}

int nvmlDeviceGetPowerUsage(long card, unsigned *milliwatts) {
    if (is("blocks")) sleep(30);
    *milliwatts = 100500 * card;
    return is("no power") ? NOT_SUPPORTED : is("power fails") ? GPU_LOST : OK;
}

int nvmlDeviceGetEnforcedPowerLimit(long card, unsigned *milliwatts) { *milliwatts = 700000; return OK; }
int nvmlDeviceGetTemperature(long card, int sensor, unsigned *celsius) { *celsius = 60 + card; return OK; }
int nvmlDeviceGetUtilizationRates(long card, unsigned *percent) { percent[0] = 75; percent[1] = 5; return OK; }
int nvmlDeviceGetClockInfo(long card, int clock, unsigned *mhz) { *mhz = clock == 1 ? 1980 : 1; return OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long card, total *bits) { *bits = 0x44; return OK; }

int nvmlDeviceGetTotalEnergyConsumption(long card, total *millijoules) {
    static int calls;
    *millijoules = calls++ ? 9000002500ULL : 9000000000ULL;
    return OK;
}

int nvmlDeviceGetTotalEccErrors(long card, int kind, int counter, total *errors) {
    static int calls;
    *errors = kind != 1 ? 999 : calls++ ? 8 : 7;
    return OK;
}

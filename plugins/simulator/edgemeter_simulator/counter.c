/* A QEMU plug-in that counts the blocks which an AArch64 program runs, and its misses in a model of the caches.
 *
 * The program marks a run by calling umask with WARM, START and STOP. From WARM the caches fill, from START
 * everything is counted, and at STOP the counts replace the file `out`, as JSON. It must run on one thread.
 *
 * Arguments, in this order: out=PATH, then l1=, l2= and l3= in KB. A core without an L3 has l3=0.
 */
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* QEMU's packages ship no header. This is the part of version 3 of its interface that is used. */
struct tb;
struct insn;
struct scoreboard;
typedef struct { struct scoreboard *board; size_t offset; } score;
typedef void memory_callback(unsigned vcpu, uint32_t info, uint64_t address, void *data);
typedef void syscall_callback(uint64_t id, unsigned vcpu, int64_t number, uint64_t first, uint64_t, uint64_t, uint64_t,
                              uint64_t, uint64_t, uint64_t, uint64_t);
struct scoreboard *qemu_plugin_scoreboard_new(size_t bytes);
void *qemu_plugin_scoreboard_find(struct scoreboard *, unsigned vcpu);
size_t qemu_plugin_tb_n_insns(const struct tb *);
struct insn *qemu_plugin_tb_get_insn(const struct tb *, size_t index);
size_t qemu_plugin_insn_data(const struct insn *, void *to, size_t bytes);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t id, struct tb *));
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, syscall_callback *);
void qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(struct tb *, int operation, score, uint64_t amount);
void qemu_plugin_register_vcpu_mem_cb(struct insn *, memory_callback *, int flags, int accesses, void *data);
enum { ADD = 0, NO_REGISTERS = 0, READS_AND_WRITES = 3 };
int qemu_plugin_version = 3;

enum { UMASK = 166, WARM = 0x51A000, START, STOP };
enum { MAX_BLOCKS = 1 << 21, LINE_BITS = 6, LEVELS = 3, STACK_POINTER = 31 };
/* A block that runs fewer times than this, or holds less than this share of the instructions, is only added up. */
enum { HOT_RUNS = 8, HOT_SHARE = 20000 };

typedef struct { uint32_t *words; size_t length; } Block;
typedef struct { uint64_t *lines; uint64_t sets, ways, streamed, scattered, written; } Cache;

static Block blocks[MAX_BLOCKS];
static size_t block_count;
static struct scoreboard *runs;
static Cache caches[LEVELS];
static bool is_watching;
static uint64_t last_line;
static char *out;

/* Outer caches see physical addresses, so pages land anywhere in them. */
static uint64_t *set_of(const Cache *cache, uint64_t line) {
    uint64_t place = cache == caches ? line : line ^ ((line >> 6) * 0x9E3779B97F4A7C15 >> 40 << 6);
    return cache->lines + (place & (cache->sets - 1)) * cache->ways;
}

static bool holds(const Cache *cache, uint64_t line) {
    uint64_t *set = set_of(cache, line);
    for (uint64_t way = 0; way < cache->ways; way++)
        if (set[way] == line) return true;
    return false;
}

/* Makes the line the most recent of its set, and says whether it was there. */
static bool touch(Cache *cache, uint64_t line) {
    uint64_t *set = set_of(cache, line), moved = line;
    for (uint64_t way = 0; way < cache->ways; way++) {
        uint64_t held = set[way];
        set[way] = moved;
        if (held == line) return true;
        moved = held;
    }
    return false;
}

/* A miss is streamed if the line before it is still in the L1: a prefetcher would have seen it coming. */
static void on_access(unsigned vcpu, uint32_t info, uint64_t address, void *is_store) {
    uint64_t line = address >> LINE_BITS;
    if (!is_watching || line == last_line) return;
    last_line = line;
    if (touch(caches, line)) return;
    bool is_streamed = holds(caches, line - 1);
    Cache *cache = caches;
    do {
        ++*(is_store ? &cache->written : is_streamed ? &cache->streamed : &cache->scattered);
    } while (++cache < caches + LEVELS && cache->sets && !touch(cache, line));
}

static void on_translation(uint64_t id, struct tb *tb) {
    if (block_count == MAX_BLOCKS) {
        fputs("the simulator has no room for more blocks\n", stderr);
        exit(1);
    }
    Block *block = blocks + block_count;
    block->length = qemu_plugin_tb_n_insns(tb);
    block->words = calloc(block->length, sizeof(uint32_t));
    for (size_t index = 0; index < block->length; index++) {
        struct insn *insn = qemu_plugin_tb_get_insn(tb, index);
        qemu_plugin_insn_data(insn, block->words + index, sizeof(uint32_t));
        uint32_t word = block->words[index];
        bool is_access = (word & 0x0A000000) == 0x08000000, is_on_stack = (word >> 5 & 31) == STACK_POINTER;
        bool is_signed_load = (word & 0x3C800000) == 0x38800000;
        bool is_store = !(word >> 22 & 1) && !is_signed_load;
        if (is_access && !is_on_stack)
            qemu_plugin_register_vcpu_mem_cb(insn, on_access, NO_REGISTERS, READS_AND_WRITES, (void *)is_store);
    }
    qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(tb, ADD, (score){runs, block_count++ * sizeof(uint64_t)}, 1);
}

static void report(const uint64_t *counts) {
    FILE *file = fopen(out, "w");
    if (!file) exit(1);
    uint64_t total = 0, cold = 0;
    for (size_t index = 0; index < block_count; index++) total += counts[index] * blocks[index].length;
    const char *comma = "";
    fputs("{\"blocks\": [", file);
    for (size_t index = 0; index < block_count; index++) {
        uint64_t instructions = counts[index] * blocks[index].length;
        if (counts[index] < HOT_RUNS || instructions * HOT_SHARE < total) {
            cold += instructions;
            continue;
        }
        fprintf(file, "%s[%" PRIu64 ", \"", comma, counts[index]);
        for (size_t at = 0; at < blocks[index].length; at++) fprintf(file, "%08" PRIx32, blocks[index].words[at]);
        fputs("\"]", file);
        comma = ",";
    }
    fprintf(file, "], \"instructions\": %" PRIu64 ", \"cold_instructions\": %" PRIu64 ", \"misses\": [", total, cold);
    for (Cache *cache = caches; cache < caches + LEVELS && cache->sets; cache++)
        fprintf(file, "%s[%" PRIu64 ", %" PRIu64 ", %" PRIu64 "]", cache == caches ? "" : ",", cache->streamed,
                cache->scattered, cache->written);
    fputs("]}", file);
    fclose(file);
}

static void on_syscall(uint64_t id, unsigned vcpu, int64_t number, uint64_t mark, uint64_t a2, uint64_t a3,
                       uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7, uint64_t a8) {
    if (number != UMASK || mark < WARM || mark > STOP) return;
    uint64_t *counts = qemu_plugin_scoreboard_find(runs, vcpu);
    is_watching = mark != STOP;
    if (mark == STOP) {
        report(counts);
        return;
    }
    memset(counts, 0, block_count * sizeof(uint64_t));
    for (Cache *cache = caches; cache < caches + LEVELS; cache++) {
        cache->streamed = cache->scattered = cache->written = 0;
        if (mark == WARM) memset(cache->lines, 0, cache->sets * cache->ways * sizeof(uint64_t));
    }
}

int qemu_plugin_install(uint64_t id, const void *info, int count, char **arguments) {
    static const uint64_t ways[LEVELS] = {4, 16, 16};
    if (count != 1 + LEVELS) return 1;
    out = strdup(strchr(arguments[0], '=') + 1);
    for (int level = 0; level < LEVELS; level++) {
        uint64_t lines = strtoull(strchr(arguments[1 + level], '=') + 1, NULL, 10) << 10 >> LINE_BITS;
        caches[level] = (Cache){.lines = calloc(lines + 1, sizeof(uint64_t)), .sets = lines / ways[level], .ways = ways[level]};
    }
    runs = qemu_plugin_scoreboard_new(MAX_BLOCKS * sizeof(uint64_t));
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    return 0;
}

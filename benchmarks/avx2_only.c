// Hides AVX-512, VNNI and AMX from a program, so that every library in it takes its AVX2 kernels. ONNX Runtime has no
// setting for that. For LD_PRELOAD, on Linux with `cpuid_fault` among the processor's flags; see `make bench-avx2`.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CPUID_OPCODE 0xA20F
// The bits of leaf 7 that announce them.
#define WIDE_EBX 0xDC230000u
#define WIDE_ECX 0x00005842u
#define WIDE_EDX 0x03C0010Cu

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (info->si_code != SI_KERNEL || *(unsigned short *)registers[REG_RIP] != CPUID_OPCODE) {
        signal(number, SIG_DFL);  // a real fault, which happens again on return
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    allow_cpuid(1);
    __cpuid_count(leaf, part, a, b, c, d);
    allow_cpuid(0);
    if (leaf == 7 && part == 0) b &= ~WIDE_EBX, c &= ~WIDE_ECX, d &= ~WIDE_EDX;
    if (leaf == 7 && part == 1) a = d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO}, NULL);
    if (allow_cpuid(0)) perror("This processor's features cannot be hidden"), exit(1);
}

"""The system calls that a program is refused, because namespaces and resource limits do not cover what they give."""

import errno
import struct

# Each number is that of x86-64, then of AArch64.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SOCKET, _CLONE = (41, 198), (56, 220)
_MISSING = {
    # In a user namespace of its own a program could mount a file system of any size. The flags of clone3 are out of a
    # filter's sight, and the C library falls back on clone.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Memory that lies in no address space.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    # The user's keys, which have no namespace.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # It would open sockets past this filter.
    "io_uring_setup": (425, 425),
    # With them a program could make the sandbox's first process outlive Ratchet.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # Common ways into the kernel.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_FAMILIES = (1, 2, 10)
"""Unix, IPv4 and IPv6. Some others, such as a virtual machine's vsock, reach past a network namespace."""
_NEW_USER_NAMESPACE, _X32_CALL = 0x10000000, 0x40000000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def filter_for(machine: str) -> bytes:
    """A BPF program. A condition gives how many instructions to skip if it holds, and how many if not."""
    column = list(ARCHITECTURES).index(machine)
    allow, missing, refuse = ((_RETURN, 0, 0, each) for each in (_ALLOW, _FAIL | errno.ENOSYS, _FAIL | errno.EPERM))
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, ARCHITECTURES[machine]), missing]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALL), missing]
    for numbers in _MISSING.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), missing]
    families = [step for family in _FAMILIES for step in [(_IF_EQUAL, 0, 1, family), allow]]
    for numbers, rule in [
        (_CLONE, [(_IF_ANY_BIT, 0, 1, _NEW_USER_NAMESPACE), refuse, allow]),
        (_SOCKET, [*families, refuse]),
    ]:
        program += [(_IF_EQUAL, 0, len(rule) + 1, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT), *rule]
    return b"".join(struct.pack("HBBI", *step) for step in [*program, allow])

package shape

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/link"
)

// Linux drops what a link sends while a qdisc is added to it. From Linux 6.6, tcx runs an eBPF program on a link's ingress
// with no qdisc. So a shared link that is not Cleat's, and has no qdisc yet, gets the localnet filter that way.
// The calls to bpf(2) are by hand, because an eBPF library would add to the start of every plugin.

// The program's name says who turned route_localnet on, as the handle of the tc filter does.
const foundOnName, raisedName = "cleat_lo_found", "cleat_lo_raised"

// mayUseTCX reports whether the link is one on which adding a qdisc would disturb somebody else's traffic.
func mayUseTCX(on netlink.Link) bool { return isShared(on) && !link.IsOwn(on) }

// PausesAtFirstPort reports whether a link has no qdisc yet and will need one for the localnet filter, since tcx is not available.
func PausesAtFirstPort(name string) bool {
	on, _ := link.Named(name)
	if on == nil || !mayUseTCX(on) || link.HasIngressQdisc(on) {
		return false
	}
	_, err := tcxPrograms(on)
	return err != nil || kernel.TCX.Disabled()
}

// ebpfInstruction is struct bpf_insn.
type ebpfInstruction struct {
	code, registers uint8
	offset          int16
	immediate       int32
}

// registers packs the bit fields dst_reg and src_reg.
func registers(destination, source uint8) uint8 {
	if binary.NativeEndian.Uint16([]byte{1, 0}) == 1 {
		return source<<4 | destination
	}
	return destination<<4 | source
}

// toEBPF translates the instructions that localnetProgram uses, with register 0 as the accumulator.
// Each becomes exactly two, so a jump's distance doubles.
func toEBPF(classic []bpf.Instruction) ([]ebpfInstruction, error) {
	// Loads from the packet need the context in register 6.
	const context, mov, move64, exit, toBigEndian = 6, 0xb0, 0x07, 0x90, 0xd8
	// These are the offsets of the fields in struct __sk_buff.
	fields := map[bpf.Extension]int16{bpf.ExtMark: 8, bpf.ExtProto: 16, bpf.ExtVLANTag: 24}
	tests := map[bpf.JumpTest]uint8{bpf.JumpEqual: unix.BPF_JEQ, bpf.JumpBitsSet: unix.BPF_JSET}
	skip := func(count uint8) ebpfInstruction {
		return ebpfInstruction{code: unix.BPF_JMP | unix.BPF_JA, offset: 2 * int16(count)}
	}
	program := []ebpfInstruction{{code: move64 | mov | unix.BPF_X, registers: registers(context, 1)}}
	for _, instruction := range classic {
		var first ebpfInstruction
		second, known := skip(0), true
		switch in := instruction.(type) {
		case bpf.LoadExtension:
			first = ebpfInstruction{code: unix.BPF_LDX | unix.BPF_MEM | unix.BPF_W, registers: registers(0, context)}
			if first.offset, known = fields[in.Num]; in.Num == bpf.ExtProto {
				second = ebpfInstruction{code: unix.BPF_ALU | toBigEndian, immediate: 16}
			}
		case bpf.LoadAbsolute:
			first, known = ebpfInstruction{code: unix.BPF_LD | unix.BPF_ABS | unix.BPF_B, immediate: int32(in.Off)}, in.Size == 1
		case bpf.JumpIf:
			first = ebpfInstruction{code: unix.BPF_JMP | tests[in.Cond], offset: 1 + 2*int16(in.SkipTrue), immediate: int32(in.Val)}
			second, known = skip(in.SkipFalse), tests[in.Cond] != 0
		case bpf.RetConstant:
			first, second = ebpfInstruction{code: unix.BPF_ALU | mov, immediate: int32(in.Val)}, ebpfInstruction{code: unix.BPF_JMP | exit}
		default:
			known = false
		}
		if !known {
			return nil, fmt.Errorf("no eBPF for the instruction %v", instruction)
		}
		program = append(program, first, second)
	}
	return program, nil
}

// callBPF runs a command with the start of union bpf_attr. The kernel takes the rest for zeros.
func callBPF[T any](command uintptr, attr *T) (int, error) {
	result, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
	if errno != 0 {
		return 0, errno
	}
	return int(result), nil
}

// address pins a value, so that the kernel can be given its address as a number.
func address[T any](pins *runtime.Pinner, value *T) uint64 {
	pins.Pin(value)
	return uint64(uintptr(unsafe.Pointer(value)))
}

// attachment is the part of union bpf_attr for BPF_PROG_ATTACH and BPF_PROG_DETACH.
type attachment struct{ link, program, kind, flags uint32 }

// attachTCX puts the filter before all other programs of the link. It stays there after this process has ended.
func (f LocalnetFilter) attachTCX(on netlink.Link) error {
	if kernel.TCX.Disabled() {
		return errors.ErrUnsupported
	}
	code, err := toEBPF(localnetProgram())
	if err != nil {
		return err
	}
	var pins runtime.Pinner
	defer pins.Unpin()
	load := struct {
		kind, count   uint32
		code, license uint64
		_             [24]byte // The log, the kernel's version and flags.
		name          [unix.BPF_OBJ_NAME_LEN]byte
	}{kind: unix.BPF_PROG_TYPE_SCHED_CLS, count: uint32(len(code)), code: address(&pins, &code[0]), license: address(&pins, new(byte))}
	if f.Raised {
		copy(load.name[:], raisedName)
	} else {
		copy(load.name[:], foundOnName)
	}
	program, err := callBPF(unix.BPF_PROG_LOAD, &load)
	if err != nil {
		return err
	}
	defer unix.Close(program)
	_, err = callBPF(unix.BPF_PROG_ATTACH, &attachment{uint32(on.Attrs().Index), uint32(program), unix.BPF_TCX_INGRESS, unix.BPF_F_BEFORE})
	return err
}

// tcxPrograms returns the IDs of the programs on a link's ingress. It fails if the kernel has no tcx, or the caller may not use it.
func tcxPrograms(on netlink.Link) ([]uint32, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	ids := make([]uint32, 64) // BPF_MPROG_MAX
	query := struct {
		link, kind uint32
		_          [2]uint32
		ids        uint64
		count      uint32
		_          [36]byte // The kernel writes the revision at the end.
	}{link: uint32(on.Attrs().Index), kind: unix.BPF_TCX_INGRESS, ids: address(&pins, &ids[0]), count: uint32(len(ids))}
	if _, err := callBPF(unix.BPF_PROG_QUERY, &query); err != nil {
		return nil, err
	}
	return ids[:query.count], nil
}

// eachTCX calls visit with the name and an open descriptor of each program on a link's ingress.
// Where tcx cannot be asked, Cleat cannot have used it either, so that counts as no program.
func eachTCX(on netlink.Link, visit func(name string, program int) error) (err error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	ids, _ := tcxPrograms(on)
	for _, id := range ids {
		program, openErr := callBPF(unix.BPF_PROG_GET_FD_BY_ID, &id)
		if errors.Is(openErr, unix.ENOENT) {
			continue // It has been detached since.
		} else if openErr != nil {
			return fmt.Errorf("open an eBPF program of %s: %w", on.Attrs().Name, openErr)
		}
		info := new(struct { // The start of struct bpf_prog_info.
			_    [64]byte
			name [unix.BPF_OBJ_NAME_LEN]byte
		})
		_, err = callBPF(unix.BPF_OBJ_GET_INFO_BY_FD, &struct {
			program, size uint32
			info          uint64
		}{uint32(program), uint32(unsafe.Sizeof(*info)), address(&pins, info)})
		if err == nil {
			err = visit(unix.ByteSliceToString(info.name[:]), program)
		}
		if unix.Close(program); err != nil {
			return fmt.Errorf("eBPF program %d of %s: %w", id, on.Attrs().Name, err)
		}
	}
	return nil
}

func isLocalnetProgram(name string) bool { return name == foundOnName || name == raisedName }

// findTCX returns nil if the link does not have the filter in tcx.
func findTCX(on netlink.Link) (found *LocalnetFilter, _ error) {
	if !mayUseTCX(on) {
		return nil, nil
	}
	err := eachTCX(on, func(name string, _ int) error {
		if isLocalnetProgram(name) {
			found = &LocalnetFilter{Link: on.Attrs().Name, Raised: name == raisedName}
		}
		return nil
	})
	return found, err
}

// detachTCX reports whether the link had the filter in tcx.
func detachTCX(on netlink.Link) (had bool, _ error) {
	if !mayUseTCX(on) {
		return false, nil
	}
	err := eachTCX(on, func(name string, program int) error {
		if !isLocalnetProgram(name) {
			return nil
		}
		had = true
		_, err := callBPF(unix.BPF_PROG_DETACH, &attachment{link: uint32(on.Attrs().Index), program: uint32(program), kind: unix.BPF_TCX_INGRESS})
		return err
	})
	return had, err
}

package ipam

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/cleatnet/cleat/internal/base/atomicfile"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Request asks for one address from each set.
type Request struct {
	Store ledger.Store
	Sets  []RangeSet
	// Required addresses must be given, each from a set of its own.
	Required []netip.Addr
	// Preferred addresses are given if they are free, or leased to the same owner.
	Preferred []netip.Addr
	// NodeWide is true if the sets are in the node's subnet. Siblings then lists the other stores that may
	// allocate from that subnet.
	NodeWide bool
	Siblings []string
	// Imported, if not nil, has the addresses that this call's own import has just found in use. The store's
	// stamp need not be valid then.
	Imported map[netip.Addr]Owner

	// unleased lists addresses that are in use although they have no lease.
	unleased []netip.Addr
}

// Contains reports whether the address is in one of the sets.
func (r Request) Contains(addr netip.Addr) bool {
	return slices.ContainsFunc(r.Sets, func(set RangeSet) bool { return set.Contains(addr) })
}

// UnavailableError means that the wanted address is leased to somebody else, or that the set is full.
type UnavailableError struct {
	index int
	set   RangeSet
	// required is the address that was asked for. If zero, the set is full.
	required netip.Addr
}

func (e *UnavailableError) Error() string {
	if e.required.IsValid() {
		return fmt.Sprintf("failed to allocate for range %d: requested IP address %s is not available in range set %s",
			e.index, e.required, e.set)
	}
	return fmt.Sprintf("failed to allocate for range %d: no IP addresses available in range set: %s", e.index, e.set)
}

// Full reports that any address of the set would have done, and none is free.
func (e *UnavailableError) Full() bool { return !e.required.IsValid() }

// Blocks reports whether freeing a lease on addr could resolve the error.
func (e *UnavailableError) Blocks(addr netip.Addr) bool {
	if e.required.IsValid() {
		return addr == e.required
	}
	return e.set.Contains(addr)
}

// Reserve leases addresses to owner. It calls record with the addresses before it writes any lease, so that no lease of
// Cleat's exists without a record. It fails with ledger.ErrUnverified if the store needs an import first.
func (st Stores) Reserve(request Request, owner Owner, record func([]cni.IP) error) (ips []cni.IP, err error) {
	if err := os.MkdirAll(request.Store.Dir, 0o755); err != nil {
		return nil, cni.IOFailure.Errorf("make the lease directory: %w", err)
	}
	err = locked(request.Store.Dir, func(s store) error {
		verified, unleased, renew := st.Ledger.LeasesStamp(request.Store.Dir).Verify()
		defer renew()
		verified = verified && !slices.ContainsFunc(request.Siblings, st.changedByOthers)
		if request.unleased = unleased; !verified && request.Imported == nil {
			return ledger.ErrUnverified
		} else if !verified {
			request.unleased = slices.Collect(maps.Keys(request.Imported))
		}
		if ips, err = s.choose(request, owner); err != nil {
			return err
		}
		if err := record(ips); err != nil {
			return err
		}
		for i, ip := range ips {
			if err := s.write(i, ip.Address.Addr(), owner); err != nil {
				return cni.IOFailure.Errorf("lease %s (%s must be writable and have room): %w", ip.Address.Addr(), s, err)
			}
		}
		return nil
	})
	return ips, err
}

func (s store) choose(request Request, owner Owner) ([]cni.IP, error) {
	ips := make([]cni.IP, len(request.Sets))
	for i, set := range request.Sets {
		addr, err := s.chooseFrom(i, request, owner)
		if err != nil {
			return nil, err
		}
		r := set[set.index(addr)]
		ips[i] = cni.IP{Address: netip.PrefixFrom(addr, r.Subnet.Bits()), Gateway: r.Gateway}
	}
	return ips, nil
}

func (s store) chooseFrom(index int, request Request, owner Owner) (netip.Addr, error) {
	set := request.Sets[index]
	unavailable := &UnavailableError{index: index, set: set}
	if i := slices.IndexFunc(request.Required, set.Contains); i >= 0 {
		unavailable.required = request.Required[i]
		available, err := s.available(unavailable.required, request, owner)
		if err == nil && !available {
			err = unavailable
		}
		return unavailable.required, err
	}
	for _, addr := range request.Preferred {
		if !set.Leasable(addr) {
			continue
		} else if available, err := s.available(addr, request, owner); err != nil || available {
			return addr, err
		}
	}
	// If the cursor is missing or corrupt, allocation starts at the beginning of the set.
	cursor, _ := os.ReadFile(s.cursorPath(index))
	last, _ := netip.ParseAddr(string(cursor))
	stores := append([]string{string(s)}, request.Siblings...)
	for addr := range set.After(last) {
		if free, err := isFree(addr, stores); err != nil || free && !slices.Contains(request.unleased, addr) {
			return addr, err
		}
	}
	return netip.Addr{}, unavailable
}

// available reports whether owner can have an address that it has named. It may hold the lease already.
func (s store) available(addr netip.Addr, request Request, owner Owner) (bool, error) {
	lease, held, err := s.read(addr)
	freeInSiblings, _ := isFree(addr, request.Siblings)
	return (!held || lease.Owner() == owner) && freeInSiblings && !slices.Contains(request.unleased, addr), err
}

func isFree(addr netip.Addr, stores []string) (bool, error) {
	for _, dir := range stores {
		if _, err := os.Lstat(store(dir).path(addr)); err == nil {
			return false, nil
		} else if !absent(err) {
			return false, cni.IOFailure.Errorf("look for a lease: %w", err)
		}
	}
	return true, nil
}

func (s store) cursorPath(index int) string {
	return filepath.Join(string(s), "last_reserved_ip."+strconv.Itoa(index))
}

func (s store) write(index int, addr netip.Addr, owner Owner) error {
	if err := s.create(addr, owner); err != nil {
		return err
	}
	return overwrite(s.cursorPath(index), addr.String())
}

// create writes a lease atomically. An empty file left by a killed call would name no owner, so no DEL could free it.
func (s store) create(addr netip.Addr, owner Owner) error {
	return atomicfile.Replace(s.path(addr), atomicfile.Options{Temp: s.tempPath()}, func(temp string) error {
		return overwrite(temp, owner.content())
	})
}

// overwrite writes a file in place. It avoids O_TRUNC, which makes ext4 and XFS start a disk write at close.
func overwrite(path, content string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.WriteString(content); err == nil {
		err = file.Truncate(int64(len(content)))
	}
	return errors.Join(err, file.Close())
}

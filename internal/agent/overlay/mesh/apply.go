package mesh

import (
	"cmp"
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// apply goes on past failures. It counts what it has changed, and returns why the kernel refuses each entry that it does.
func (m *Mesh) apply(conn routing, add, remove []Entry) (changes int, refused map[Entry]error, err error) {
	add, added := splitRemotes(add)
	remove, removed := splitRemotes(remove)
	var again []Entry
	for batch := range slices.Chunk(add, batchSize) {
		failed, err := conn.addAll(batch, m.installed)
		if err != nil {
			return changes, nil, err
		}
		for _, entry := range batch {
			if !slices.Contains(failed, entry) {
				m.installed[entry.place()], changes = entry, changes+1
			}
		}
		again = append(again, failed...)
	}
	for _, entry := range remove {
		if err = cmp.Or(err, conn.remove(entry)); m.installed[entry.place()] == entry {
			delete(m.installed, entry.place())
			changes++
		}
	}
	// What was in the way may be gone now.
	refused = map[Entry]error{}
	for _, entry := range again {
		if why := conn.add(entry, m.installed[entry.place()]); why != nil {
			refused[entry] = why
			delete(m.installed, entry.place())
		} else {
			m.installed[entry.place()], changes = entry, changes+1
		}
	}
	if len(added)+len(removed) == 0 {
		return changes, refused, err
	}
	for _, remote := range removed {
		delete(m.installed, remote.place())
	}
	for _, remote := range added {
		m.installed[remote.place()] = remote
	}
	return changes + len(added) + len(removed), refused, cmp.Or(err, m.Backend.(Carrier).Change(added, removed))
}

// splitRemotes parts what is the kernel's from what is a Carrier's.
func splitRemotes(entries []Entry) (rest []Entry, remotes []Remote) {
	rest = slices.DeleteFunc(entries, func(entry Entry) bool {
		remote, is := entry.(Remote)
		if is {
			remotes = append(remotes, remote)
		}
		return is
	})
	return rest, remotes
}

// hostFaults say nothing of the entry that met them.
var hostFaults = []error{unix.ENODEV, unix.ENETDOWN, unix.ENOMEM, unix.ENOBUFS, unix.EPERM}

// blame lays each refused entry to its peer, or else returns it as the node's own failure. The entry stays
// wanted, so each Sync tries it again, and the notice of what was in its way calls for one.
func (m *Mesh) blame(refused map[Entry]error, paths []*path, refusals map[int]error) (err error) {
	if len(refused) == 0 {
		return nil
	}
	m.basis.partial = true
	for _, entry := range m.basis.own {
		err = cmp.Or(err, refused[entry])
	}
	for i, way := range paths {
		for _, entry := range way.all() {
			if why := refused[entry]; slices.ContainsFunc(hostFaults, func(fault error) bool { return errors.Is(why, fault) }) {
				err = cmp.Or(err, why)
			} else if why != nil && refusals[i] == nil {
				refusals[i] = why
			}
		}
	}
	return err
}

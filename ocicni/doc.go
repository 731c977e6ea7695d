// Package ocicni attaches a container runtime's pods to CNI networks.
//
// It has the API of github.com/cri-o/ocicni/pkg/ocicni, runs any CNI
// plugins, and shares its cache with libcni. Beyond that it promises:
//
//   - A set-up that fails is undone. One that is killed is in the cache, so
//     the next set-up, teardown or GC undoes it.
//   - Teardown needs only the pod's ID. The namespace may be gone or another
//     pod's by now, and the configuration changed or deleted.
//   - GC keeps every attachment of every pod that it is given.
//   - A file that breaks leaves its last good version in use.
//
// It needs no helper program, and logs through the default logger of [log/slog].
package ocicni

// Package vm has the guest's side of `make test-vm`, and the tests that load and
// unload modules, which only a kernel of their own allows.
package vm

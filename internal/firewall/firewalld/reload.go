package firewalld

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cleatnet/cleat/internal/kernel"
)

// Reload puts the permanent configuration in force, which is the only way to a new zone. It
// then puts back what was only in the runtime configuration: that may be the administrator's way in.
func (b *Backend) Reload() error {
	var restores []func() error
	for _, save := range []func() ([]func() error, error){b.saveSets, b.saveSettings, b.saveDirect} {
		more, err := save()
		if err != nil {
			return err
		}
		restores = append(restores, more...)
	}
	if err := b.ask(object, "reload", nil); err != nil {
		return err
	}
	// A link or a source can join one zone only after it has left another, so what fails is tried again.
	restores = slices.DeleteFunc(restores, func(restore func() error) bool { return restore() == nil })
	var err error
	for _, restore := range restores {
		err = errors.Join(err, restore())
	}
	if err != nil {
		return fmt.Errorf("put back firewalld's runtime configuration after a reload: %w", err)
	}
	return nil
}

func (b *Backend) saveSettings() (restores []func() error, _ error) {
	for lister, open := range map[string]func(string) editable{"zone.getZones": b.runtimeZone, "policy.getPolicies": b.runtimePolicy} {
		var names []string
		if err := b.ask(object, lister, &names); err != nil {
			return nil, err
		}
		for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == Zone || name == policy }) {
			before, err := open(name).read()
			if err != nil {
				return nil, err
			}
			restores = append(restores, func() error {
				now, err := open(name).read()
				if err != nil {
					return unlessAbsent(err)
				}
				return open(name).write(before.undoing(now))
			})
		}
	}
	return restores, nil
}

func (b *Backend) saveSets() (restores []func() error, _ error) {
	var names []string
	if err := b.ask(object, "ipset.getIPSets", &names); err != nil {
		return nil, err
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return name == setName(kernel.IPv4) || name == setName(kernel.IPv6) }) {
		var before []string
		if b.ask(object, "ipset.getEntries", &before, name) != nil {
			continue // One with a timeout has no list.
		}
		restores = append(restores, func() error {
			var now []string
			if err := b.ask(object, "ipset.getEntries", &now, name); err != nil || slices.Equal(now, before) {
				return unlessAbsent(err)
			}
			return b.ask(object, "ipset.setEntries", nil, name, before)
		})
	}
	return restores, nil
}

func (b *Backend) saveDirect() (restores []func() error, _ error) {
	for _, kind := range []string{"Chain", "Rule", "Passthrough"} {
		var before [][]any
		if err := b.ask(object, "direct.getAll"+kind+"s", &before); err != nil {
			return nil, err
		}
		for _, fields := range before {
			restores = append(restores, func() error {
				if err := b.ask(object, "direct.add"+kind, nil, fields...); !says(err, "ALREADY_ENABLED") {
					return err
				}
				return nil
			})
		}
	}
	return restores, nil
}

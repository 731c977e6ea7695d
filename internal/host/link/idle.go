package link

// DeleteIdleBridge deletes a bridge of Cleat's that has no port. The caller must keep ADDs away from it meanwhile.
func DeleteIdleBridge(name string) error {
	bridge, err := byName(name)
	if bridge == nil || bridge.Type() != "bridge" || !IsOwn(bridge) {
		return err
	}
	if ports, err := portsOf(bridge); err != nil || len(ports) > 0 {
		return err
	}
	return Delete(Identify(bridge))
}

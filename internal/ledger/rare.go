package ledger

import "encoding/json"

// Before encoding/json reads or writes a record it studies every type that one
// could hold, which takes a tenth of a call. It stops at a type that encodes
// itself, so these rarer parts are studied only by a call that has them.

// MarshalJSON is the default encoding.
func (p *DHCP) MarshalJSON() ([]byte, error) {
	type plain DHCP
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Group) MarshalJSON() ([]byte, error) {
	type plain Group
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Limit) MarshalJSON() ([]byte, error) {
	type plain Limit
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Retraction) MarshalJSON() ([]byte, error) {
	type plain Retraction
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *SourceRouting) MarshalJSON() ([]byte, error) {
	type plain SourceRouting
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Sublink) MarshalJSON() ([]byte, error) {
	type plain Sublink
	return json.Marshal((*plain)(p))
}

// MarshalJSON is the default encoding.
func (p *Tuning) MarshalJSON() ([]byte, error) {
	type plain Tuning
	return json.Marshal((*plain)(p))
}

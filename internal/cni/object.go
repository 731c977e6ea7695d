package cni

import (
	"encoding/json"
	"maps"
	"strings"
)

// Object is a configuration that is passed on to another plugin. Its keys may be in any letter case.
type Object map[string]json.RawMessage

// JSON encodes a plain value, which cannot fail.
func JSON(value any) json.RawMessage {
	text, _ := json.Marshal(value)
	return text
}

// Clone returns a copy that is not nil.
func (o Object) Clone() Object {
	clone := Object{}
	maps.Copy(clone, o)
	return clone
}

// Get returns nil for a key that is missing or null.
func (o Object) Get(key string) json.RawMessage {
	for name, value := range o {
		if strings.EqualFold(name, key) && string(value) != "null" {
			return value
		}
	}
	return nil
}

// Child returns a copy of the object under a key. If the value is not an object, it returns an empty one.
func (o Object) Child(key string) Object {
	var child Object
	_ = json.Unmarshal(o.Get(key), &child)
	return child.Clone()
}

// Delete removes keys.
func (o Object) Delete(keys ...string) {
	for _, key := range keys {
		maps.DeleteFunc(o, func(name string, _ json.RawMessage) bool { return strings.EqualFold(name, key) })
	}
}

// Set gives a key a value.
func (o Object) Set(key string, value any) {
	o.Delete(key)
	o[key] = JSON(value)
}

// SetDefault gives a key a value, unless it already has one.
func (o Object) SetDefault(key string, value any) {
	if o.Get(key) == nil {
		o.Set(key, value)
	}
}

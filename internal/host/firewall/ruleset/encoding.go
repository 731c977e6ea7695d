package ruleset

import (
	"encoding/hex"
	"encoding/json"
	"fmt"
	"reflect"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"

	"github.com/cleatnet/cleat/internal/host/firewall/nft/stmt"
)

// MarshalText gives the bytes in hex.
func (k Key) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, []byte(k)), nil }

// UnmarshalText reads them back.
func (k *Key) UnmarshalText(text []byte) error {
	raw, err := hex.AppendDecode(nil, text)
	*k = Key(raw)
	return err
}

// expressions has an example of each kind that a rule may use.
var expressions = []expr.Any{
	&expr.Bitwise{}, &expr.Cmp{}, &expr.Counter{}, &expr.Ct{}, &expr.Dynset{}, &expr.Fib{}, &expr.Immediate{}, &expr.Limit{},
	&expr.Log{}, &expr.Lookup{}, &expr.Meta{}, &expr.Notrack{}, &expr.Payload{}, &expr.Queue{},
	&expr.Range{}, &expr.Target{}, &expr.Verdict{},
}

func typeOf(expression expr.Any) reflect.Type { return reflect.TypeOf(expression).Elem() }

// tagged is an expression with the name of its type.
type tagged[T any] struct {
	Type  string `json:"type"`
	Value T      `json:"value"`
}

// MarshalJSON tags each expression.
func (r Rules) MarshalJSON() ([]byte, error) {
	rules := make([][]tagged[expr.Any], len(r))
	for i, rule := range r {
		for _, expression := range rule {
			rules[i] = append(rules[i], tagged[expr.Any]{typeOf(expression).Name(), expression})
		}
	}
	return json.Marshal(rules)
}

// UnmarshalJSON fails on a kind of expression that only another release knows.
func (r *Rules) UnmarshalJSON(text []byte) error {
	var rules [][]tagged[json.RawMessage]
	if err := json.Unmarshal(text, &rules); err != nil {
		return err
	}
	*r = make([]stmt.Clause, len(rules))
	for i, rule := range rules {
		for _, encoded := range rule {
			expression, err := decodeExpression(encoded)
			if err != nil {
				return err
			}
			(*r)[i] = append((*r)[i], expression)
		}
	}
	return nil
}

func decodeExpression(encoded tagged[json.RawMessage]) (expr.Any, error) {
	for _, example := range expressions {
		if typeOf(example).Name() == encoded.Type {
			expression := reflect.New(typeOf(example)).Interface().(expr.Any)
			if target, ok := expression.(*expr.Target); ok {
				target.Info = new(xt.Unknown)
			}
			return expression, json.Unmarshal(encoded.Value, expression)
		}
	}
	return nil, fmt.Errorf("a rule has an expression of the unknown type %.40q", encoded.Type)
}

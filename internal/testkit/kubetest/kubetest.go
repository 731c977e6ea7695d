// Package kubetest lets a unit test play the API server for one collection.
package kubetest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
)

// Request is a list or a watch that waits for the test to answer it.
type Request struct {
	url.Values
	Answer chan<- http.HandlerFunc
}

// Send answers with a body.
func (r Request) Send(body string) {
	r.Answer <- func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, body) }
}

// Refuse answers with an error code.
func (r Request) Refuse(code int, retryAfter string) {
	r.Answer <- func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", retryAfter)
		w.WriteHeader(code)
	}
}

// Hold leaves a watch open after its events.
func (r Request) Hold(events string) {
	r.Answer <- func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, events)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	}
}

// Scripted starts a server whose requests for a collection go to the test. Without streaming, the server is one
// that cannot send a list as a watch. other answers all else.
func Scripted(t *testing.T, collection string, streaming bool, other http.HandlerFunc) (address string, requests <-chan Request) {
	asked := make(chan Request)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch answer := make(chan http.HandlerFunc, 1); {
		case r.URL.Path != collection:
			other(w, r)
		case r.URL.Query().Has("sendInitialEvents") && !streaming:
			w.WriteHeader(http.StatusUnprocessableEntity)
		default:
			select {
			case asked <- Request{r.URL.Query(), answer}:
			case <-r.Context().Done():
			}
			select {
			case handle := <-answer:
				handle(w, r)
			case <-r.Context().Done():
			}
		}
	}))
	t.Cleanup(server.Close)
	return server.URL, asked
}

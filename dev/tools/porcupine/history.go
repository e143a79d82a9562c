package main

import (
	"bufio"
	"encoding/json"
	"io"
	"strconv"
)

// history has the guards that were seen to be held. Times are in nanoseconds.
type history struct {
	guards map[uint64]*guard
	faults []fault
	end    int64
}

type guard struct {
	id                                    uint64
	worker                                int
	style                                 style
	tokens                                map[string]uint64
	asked, granted, downgrading, lastHeld int64
	isSlotDone                            bool
}

// first is the guard that took the lock, which for a resumed one is another.
func (g *guard) first() uint64 {
	if g.style.Resumed != nil {
		return g.style.Resumed.From
	}
	return g.id
}

// style is a word, or an object with one of these keys.
type style struct {
	word    string
	Permits *struct{ Permits, Capacity int }
	Once    *struct{ Slot uint64 }
	Resumed *struct{ From uint64 }
}

func (s *style) UnmarshalJSON(text []byte) error {
	if text[0] == '"' {
		return json.Unmarshal(text, &s.word)
	}
	type fields style
	return json.Unmarshal(text, (*fields)(s))
}

// fault took effect between Since and by.
type fault struct {
	Kind   string
	Worker *int
	Since  int64
	by     int64
}

// event has the fields of every event that the model needs.
type event struct {
	fault
	Guard  uint64
	Style  style
	Tokens [][2]string
	Held   bool
}

// readHistory needs each guard's events in the order in which they happened.
func readHistory(input io.Reader) (*history, error) {
	h := &history{guards: map[uint64]*guard{}}
	lines := json.NewDecoder(bufio.NewReader(input))
	for lines.More() {
		var line struct {
			At    int64
			Event map[string]event
		}
		if err := lines.Decode(&line); err != nil {
			return nil, err
		}
		h.end = max(h.end, line.At)
		for name, e := range line.Event {
			if err := h.add(line.At, name, e); err != nil {
				return nil, err
			}
		}
	}
	for _, g := range h.guards {
		// It was lost before the downgrade, so it never was a reader.
		if g.downgrading > g.lastHeld {
			g.downgrading = 0
		}
	}
	return h, nil
}

func (h *history) add(at int64, name string, e event) error {
	g := h.guards[e.Guard]
	switch {
	case name == "struck":
		e.by = at
		h.faults = append(h.faults, e.fault)
	case name == "granted" && e.Held:
		g = &guard{id: e.Guard, worker: *e.Worker, style: e.Style, asked: at, granted: at, lastHeld: at}
		g.tokens = map[string]uint64{}
		for _, pair := range e.Tokens {
			token, err := strconv.ParseUint(pair[1], 10, 64)
			if err != nil {
				return err
			}
			g.tokens[pair[0]] = token
		}
		h.guards[g.id] = g
	case g == nil:
	case name == "asked":
		g.asked = e.Since
	case name == "held":
		g.lastHeld = max(g.lastHeld, at)
	case name == "downgrading":
		g.downgrading = at
	case name == "slot_done":
		g.isSlotDone = true
	}
	return nil
}

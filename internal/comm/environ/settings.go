package environ

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/rs/zerolog"
)

// Logger returns the library's default logger, which writes to standard error.
// With an error it is the logger of the default level.
func Logger(getenv func(string) string) (zerolog.Logger, error) {
	name := cmp.Or(getenv("DDP_LOG_LEVEL"), "warn")
	level, err := zerolog.ParseLevel(name)
	if err != nil {
		level, err = zerolog.WarnLevel, fmt.Errorf("DDP_LOG_LEVEL is %q; it must be debug, info, warn, error or disabled", name)
	}
	console := zerolog.ConsoleWriter{Out: os.Stderr, NoColor: true, TimeFormat: time.TimeOnly}
	return zerolog.New(console).Level(level).With().Timestamp().Logger(), err
}

// Duration reads a variable that holds a length of time.
func Duration(getenv func(string) string, name string, otherwise time.Duration) (time.Duration, error) {
	text := getenv(name)
	if text == "" {
		return otherwise, nil
	}
	duration, err := time.ParseDuration(text)
	if err != nil || duration <= 0 {
		return 0, fmt.Errorf("%s is %q; it must be a positive duration, such as 30s or 10m", name, text)
	}
	return duration, nil
}

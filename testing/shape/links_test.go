package shape

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestManualsLinksLeadSomewhere(t *testing.T) {
	pages, err := filepath.Glob(root + "/docs/*.md")
	if err != nil || len(pages) == 0 {
		t.Fatalf("found %d pages: %v", len(pages), err)
	}
	link := regexp.MustCompile(`\]\(([\w./-]*)(?:#([\w-]+))?\)`)
	for _, page := range append(pages, root+"/README.md", root+"/bench/README.md") {
		text, err := os.ReadFile(page)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range link.FindAllStringSubmatch(string(text), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if match[2] != "" {
				contents, _ := os.ReadFile(target)
				if !regexp.MustCompile(`(?im)^#+ ` + strings.ReplaceAll(match[2], "-", "[- ]") + `\r?$`).Match(contents) {
					t.Errorf("%s: %s has no heading %s", page, target, match[2])
				}
			}
		}
	}
}

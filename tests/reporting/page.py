"""An HTML parser for assertions on report.html."""

import base64
import io
from collections import defaultdict
from html.parser import HTMLParser

from PIL import Image


class ReportPage(HTMLParser):
    """A parsed report. `text` and `tags` are keyed by section id; the header's key is None."""

    def __init__(self, content):
        super().__init__()
        self.section, self.raw_text, self.tags = None, defaultdict(str), defaultdict(list)
        self.feed(content.decode())
        self.text = {section: " ".join(text.split()) for section, text in self.raw_text.items()}

    def handle_starttag(self, tag, attrs):
        self.section = dict(attrs)["id"] if tag == "section" else self.section
        self.tags[self.section].append((tag, dict(attrs)))
        self.raw_text[self.section] += " " * (tag in ("td", "th", "li", "small"))

    def handle_data(self, data):
        self.raw_text[self.section] += data

    def find_tags(self, section, name):
        return [attributes for tag, attributes in self.tags[section] if tag == name]

    def decode_images(self, section):
        sources = (
            attributes["src"].removeprefix("data:image/jpeg;base64,")
            for attributes in self.find_tags(section, "img")
        )
        return [Image.open(io.BytesIO(base64.b64decode(source))) for source in sources]

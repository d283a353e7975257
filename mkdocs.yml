site_name: Celery on KubeMQ
site_description: A Kombu transport, a Celery result backend and a pytest kit for KubeMQ

theme:
  name: material
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Getting started: index.md
  - Going to production: production.md
  - Routing, scheduling and dead letters: tasks.md
  - Results: results.md
  - Locks, unique tasks and beat: locks.md
  - Options: options.md
  - Guarantees and limits: guarantees.md
  - Operations: operations.md
  - Performance: performance.md
  - Testing: testing.md
  - Recipes: recipes.md
  - Migrating: migrating.md
  - Compatibility: compatibility.md
  - How it works: how-it-works.md
  - Glossary: glossary.md
  - Contributing: contributing.md
  - Building and releasing: releasing.md

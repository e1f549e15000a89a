db_password: example-db-secret
# A label can choose within a role. This is its value when the key was approved.
db_is_primary: {{ pillar['bootstrap']['labels'].get('db-role') == 'primary' }}
